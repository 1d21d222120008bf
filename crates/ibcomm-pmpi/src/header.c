// The values that mpi.h defines as macros. src/mpi.rs declares the same layouts.
#include <mpi.h>
#include <stddef.h>

#ifdef OPEN_MPI
_Static_assert(sizeof(MPI_Comm) == sizeof(void *), "Open MPI's handles are pointers");
#else
_Static_assert(sizeof(MPI_Comm) == sizeof(int), "only Open MPI and the MPICH family are supported");
#endif
_Static_assert(sizeof(MPI_Fint) == sizeof(int), "a Fortran INTEGER must be a C int");
_Static_assert(sizeof(MPI_Count) == 8, "an MPI_Count must have 64 bits");

enum kind { SIGNED, UNSIGNED, BYTES, REAL, COMPLEX };

// The commonest come first. A type that this MPI lacks may be MPI_DATATYPE_NULL.
static const struct datatype {
  MPI_Datatype handle;
  enum kind kind;
} datatypes[] = {
    {MPI_DOUBLE, REAL},
    {MPI_FLOAT, REAL},
    {MPI_INT, SIGNED},
    {MPI_DOUBLE_PRECISION, REAL},
    {MPI_REAL, REAL},
    {MPI_INTEGER, SIGNED},
    {MPI_LONG, SIGNED},
    {MPI_LONG_LONG, SIGNED},
    {MPI_SHORT, SIGNED},
    {MPI_SIGNED_CHAR, SIGNED},
    {MPI_INT8_T, SIGNED},
    {MPI_INT16_T, SIGNED},
    {MPI_INT32_T, SIGNED},
    {MPI_INT64_T, SIGNED},
    {MPI_AINT, SIGNED},
    {MPI_OFFSET, SIGNED},
    {MPI_COUNT, SIGNED},
    {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UNSIGNED_SHORT, UNSIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED},
    {MPI_UINT8_T, UNSIGNED},
    {MPI_UINT16_T, UNSIGNED},
    {MPI_UINT32_T, UNSIGNED},
    {MPI_UINT64_T, UNSIGNED},
    {MPI_BYTE, BYTES},
    {MPI_C_FLOAT_COMPLEX, COMPLEX},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
    {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
    {MPI_COMPLEX, COMPLEX},
    {MPI_DOUBLE_COMPLEX, COMPLEX},
#ifdef MPI_INTEGER1
    {MPI_INTEGER1, SIGNED},
#endif
#ifdef MPI_INTEGER2
    {MPI_INTEGER2, SIGNED},
#endif
#ifdef MPI_INTEGER4
    {MPI_INTEGER4, SIGNED},
#endif
#ifdef MPI_INTEGER8
    {MPI_INTEGER8, SIGNED},
#endif
#ifdef MPI_REAL4
    {MPI_REAL4, REAL},
#endif
#ifdef MPI_REAL8
    {MPI_REAL8, REAL},
#endif
#ifdef MPI_COMPLEX8
    {MPI_COMPLEX8, COMPLEX},
#endif
#ifdef MPI_COMPLEX16
    {MPI_COMPLEX16, COMPLEX},
#endif
};

const struct {
  const struct datatype *datatypes;
  size_t datatype_count;
  void *in_place;
  MPI_Status *status_ignore;
  MPI_Comm comm_null, comm_self, comm_world;
  MPI_Datatype datatype_null, byte;
  MPI_Op sum, prod, min, max, band, bor, bxor;
  int err_other, max_error_string;
} ibcomm_mpi_header = {
    datatypes, sizeof datatypes / sizeof *datatypes,
    MPI_IN_PLACE, MPI_STATUS_IGNORE,
    MPI_COMM_NULL, MPI_COMM_SELF, MPI_COMM_WORLD,
    MPI_DATATYPE_NULL, MPI_BYTE,
    MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR,
    MPI_ERR_OTHER, MPI_MAX_ERROR_STRING,
};

! The five calls through each of MPI's three Fortran interfaces.
#define CALLS \
  integer :: rank, error, parts(3) = [1, 0, 2], whole(3), part(2) = 0; \
  double precision :: sums(3), greatest(3) = 0; \
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error); \
  whole = [1, 2, 3] * (rank + 1); sums = whole; \
  call MPI_Reduce(sums, greatest, 3, MPI_DOUBLE_PRECISION, MPI_MAX, 0, MPI_COMM_WORLD, error); \
  call MPI_Allreduce(MPI_IN_PLACE, sums, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error); \
  call MPI_Reduce_scatter(whole, part, parts, MPI_INTEGER, MPI_PROD, MPI_COMM_WORLD, error); \
  call MPI_Reduce_scatter_block(MPI_IN_PLACE, whole, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error); \
  call MPI_Barrier(MPI_COMM_WORLD, error); \
  if (rank == 0) print '(a, 6f8.1, 3i5)', 'result ', greatest, sums, part(1), whole(1), error

subroutine with_header
  include 'mpif.h'
  CALLS
end subroutine

#ifdef NO_MODULES
program main
  include 'mpif.h'
  integer :: error, round
  call MPI_Init(error)
  do round = 1, 3
    call with_header
  end do
  call MPI_Finalize(error)
end program
#else
subroutine with_module
  use mpi
  CALLS
end subroutine

subroutine with_f08
  use mpi_f08
  CALLS
end subroutine

program main
  use mpi_f08
  call MPI_Init()
  call with_header
  call with_module
  call with_f08
  call MPI_Finalize()
end program
#endif

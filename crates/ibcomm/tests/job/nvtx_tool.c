// An NVTX tool that prints each range's start and end.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

// The handle of a domain, a string or a range is its name.
static const char *name_in(const nvtxEventAttributes_t *event) {
    return (const char *)event->message.registered;
}

static void *create_domain(const char *name) { return strdup(name); }

static void *register_string(void *domain, const char *text) { return strdup(text); }

static int push(const char *domain, const nvtxEventAttributes_t *event) {
    fprintf(stderr, "nvtx|%s|push|%s\n", domain, name_in(event));
    return 0;
}

static int pop(const char *domain) {
    fprintf(stderr, "nvtx|%s|pop|\n", domain);
    return 0;
}

static nvtxRangeId_t start(const char *domain, const nvtxEventAttributes_t *event) {
    fprintf(stderr, "nvtx|%s|start|%s\n", domain, name_in(event));
    return (nvtxRangeId_t)name_in(event);
}

static void end(const char *domain, nvtxRangeId_t range) {
    fprintf(stderr, "nvtx|%s|end|%s\n", domain, (const char *)range);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
    const NvtxExportTableCallbacks *callbacks = export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks || !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) {
        return 0;
    }
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRegisterStringA] = (NvtxFunctionPointer)register_string;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)start;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end;
    return 1;
}

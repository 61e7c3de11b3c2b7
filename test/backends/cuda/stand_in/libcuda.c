/* A stand-in for NVIDIA's libcuda.so.1, which checks calls against the rules in cuda.h.
 *
 * That header declares every function here, so the compiler checks their signatures. Memory is
 * the host's, work is done at once, and kernels.py runs kernels in the emulator. A call that
 * breaks a rule gets the driver's error, and a line on stderr that says why.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_GPUS = 16, MOST_ARGUMENTS = 512, MOST_NESTING = 16, DEFAULT_SHARED = 48 << 10 };
enum { MOST_PITCH = 1 << 20 }; /* less than a GPU's, so that a test can exceed it */
enum kind { DESTROYED, STREAM = 0x57A0, EVENT, MODULE, FUNCTION, LINK, GRAPH, NODE, EXECUTABLE };
static const char CUBIN[8] = "\177ELF\0\0\0"; /* followed by the capability, then the PTX */

/* A handle is never freed, so that a use after its end is seen. */
struct handle { enum kind kind; CUcontext context; };
struct CUctx_st { int retained, peers; size_t used; CUresult fault; };
struct CUstream_st { struct handle is; };
struct CUevent_st { struct handle is; int timed; double seconds; };
struct CUmod_st { struct handle is; int number; };
struct CUfunc_st { struct handle is; CUmodule module; char *symbol; int arguments, shared_limit; };
struct CUlinkState_st { struct handle is; char *log, *cubin; size_t log_size, size; int target; };
struct work {
    CUgraphNodeType type;
    CUDA_KERNEL_NODE_PARAMS kernel;
    long long *arguments;
    CUDA_MEMCPY3D copy;
    CUevent event;
};
struct CUgraphNode_st { struct handle is; CUgraph graph; int position; struct work work; };
struct CUgraph_st { struct handle is; CUgraphNode *nodes; int count; };
struct CUgraphExec_st { struct handle is; CUgraph graph; struct work *work; int count; };
struct allocation { CUdeviceptr start; size_t size; CUcontext owner; struct allocation *next; };
struct counter { const char *name; long calls; CUresult planted; struct counter *next; };

static struct CUctx_st contexts[MOST_GPUS];
static __thread CUcontext stack[MOST_NESTING];
static __thread int depth;
static struct allocation *allocations; /* pinned ones have no owner */
static struct counter *counters;
static pid_t process; /* that called cuInit */

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}
static int gpus(void) { return setting("STAND_IN_GPUS", 8); }
static int version(void) { return setting("STAND_IN_VERSION", CUDA_VERSION); }
static int capability(void) { return setting("STAND_IN_CAPABILITY", 80); }
static size_t memory(void) { return (size_t)setting("STAND_IN_MEGABYTES", 4096) << 20; }
static int most_shared(void) { return (capability() == 90 ? 227 : capability() == 80 ? 163 : 99) << 10; }

/* What kernels.py connects, and what tests call. */

static int (*load_ptx)(const char *ptx, char *log, size_t log_size);
static int (*count_arguments)(int module, const char *symbol);
static int (*run_kernel)(int module, const char *symbol, const unsigned *sizes,
                         const long long *arguments, const size_t *regions);

void stand_in_connect(void *load, void *count, void *run) {
    load_ptx = load, count_arguments = count, run_kernel = run;
}

static struct counter *counter_of(const char *name) {
    struct counter *found = counters;
    while (found && strcmp(found->name, name)) found = found->next;
    if (!found) {
        found = calloc(1, sizeof *found);
        found->name = strdup(name);
        found->next = __atomic_exchange_n(&counters, found, __ATOMIC_SEQ_CST);
    }
    return found;
}
long stand_in_calls(const char *name) { return counter_of(name)->calls; }
void stand_in_fail_next(const char *name, int status) { counter_of(name)->planted = status; }
int stand_in_depth(void) { return depth; }

static CUresult entered(const char *name) {
    struct counter *counter = counter_of(name);
    CUresult planted = counter->planted;
    counter->calls++, counter->planted = CUDA_SUCCESS;
    return process == getpid() ? planted : CUDA_ERROR_NOT_INITIALIZED;
}

#define TRY(call) do { CUresult status_ = (call); if (status_) return status_; } while (0)
#define REQUIRE(rule, error) do { if (!(rule)) { \
    fprintf(stderr, "stand-in: %s requires %s\n", __func__, #rule); \
    return CUDA_ERROR_##error; } } while (0)
#define CURRENT stack[depth - 1]
#define ENTER() TRY(entered(__func__))
#define IN_CONTEXT() ENTER(); REQUIRE(depth > 0, INVALID_CONTEXT); TRY(CURRENT->fault)
#define LIVE(x, what) REQUIRE((x) && (x)->is.kind == what, INVALID_HANDLE)
#define OWN(x, what) LIVE(x, what); REQUIRE((x)->is.context == CURRENT, INVALID_HANDLE)
#define IS_DEFAULT(stream) ((stream) == CU_STREAM_LEGACY || (stream) == CU_STREAM_PER_THREAD)
#define MAKE(x, what) ((x) = calloc(1, sizeof *(x)), (x)->is = (struct handle){what, CURRENT})

/* Devices and contexts */

extern int PyGILState_Ensure(void), PyRun_SimpleString(const char *);
extern void PyGILState_Release(int);

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0, INVALID_VALUE);
    if (!gpus()) return CUDA_ERROR_NO_DEVICE;
    if (!process) {
        int state = PyGILState_Ensure();
        PyRun_SimpleString("exec(__import__('pathlib').Path('" KERNELS_PY "').read_text(), {})");
        PyGILState_Release(state);
        process = getpid();
    }
    return entered(__func__);
}
CUresult cuDriverGetVersion(int *found) { return *found = version(), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **words) {
    return *words = "the stand-in refuses", CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int *count) { ENTER(); return *count = gpus(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    REQUIRE(0 <= ordinal && ordinal < gpus(), INVALID_DEVICE);
    return *device = ordinal, CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER();
    return snprintf(name, length, "stand-in that is no GPU"), CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER();
    return *bytes = memory(), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 20; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = most_shared(); break;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = MOST_PITCH; break;
    default: REQUIRE(!"an attribute that it knows", INVALID_VALUE);
    }
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    REQUIRE(0 <= device && device < gpus(), INVALID_DEVICE);
    return *context = &contexts[device], contexts[device].retained++, CUDA_SUCCESS;
}
static int is_context(CUcontext x) { return contexts <= x && x < contexts + gpus() && x->retained; }
CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    REQUIRE(is_context(context) && depth < MOST_NESTING, INVALID_CONTEXT);
    return stack[depth++] = context, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER();
    REQUIRE(depth > 0, INVALID_CONTEXT);
    return *context = stack[--depth], CUDA_SUCCESS;
}
CUresult cuCtxSynchronize(void) { IN_CONTEXT(); return CUDA_SUCCESS; }
/* GPUs are joined in pairs, so that both kinds of copy are made. */
CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER();
    return *can = (device ^ peer) == 1, CUDA_SUCCESS;
}
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(is_context(peer) && !flags, INVALID_CONTEXT);
    REQUIRE(((CURRENT - contexts) ^ (peer - contexts)) == 1, PEER_ACCESS_UNSUPPORTED);
    return CURRENT->peers++ ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

/* Memory */

static CUresult allocate(CUdeviceptr *address, size_t size, CUcontext owner) {
    void *start;
    REQUIRE(size > 0, INVALID_VALUE);
    if (owner && owner->used + size > memory()) return CUDA_ERROR_OUT_OF_MEMORY;
    if (posix_memalign(&start, 256, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    if (owner) owner->used += size;
    memset(start, 0xFF, size < 1 << 20 ? size : 1 << 20);
    struct allocation *new = malloc(sizeof *new);
    *new = (struct allocation){*address = (CUdeviceptr)start, size, owner, allocations};
    return allocations = new, CUDA_SUCCESS;
}
static struct allocation *around(CUdeviceptr address) {
    struct allocation *found = allocations;
    while (found && address - found->start >= found->size) found = found->next;
    return found;
}
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT();
    return allocate(address, size, CURRENT);
}
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), INVALID_VALUE);
    return allocate((CUdeviceptr *)address, size, NULL);
}
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT();
    struct allocation **link = &allocations, *found = around(address);
    REQUIRE(found && found->start == address && found->owner == CURRENT, INVALID_VALUE);
    while (*link != found) link = &(*link)->next;
    *link = found->next, CURRENT->used -= found->size;
    return free((void *)address), free(found), CUDA_SUCCESS;
}

/* Pageable memory is refused: a copy of it would make the host wait. */
static CUresult check_end(CUmemorytype type, CUdeviceptr start, size_t pitch, size_t width,
                          size_t height, CUcontext owner) {
    struct allocation *found = around(start);
    REQUIRE(width > 0 && height > 0 && pitch >= width, INVALID_VALUE);
    REQUIRE(height == 1 || pitch <= MOST_PITCH, INVALID_VALUE);
    REQUIRE(found, INVALID_VALUE);
    REQUIRE(start + (height - 1) * pitch + width <= found->start + found->size, INVALID_VALUE);
    REQUIRE(type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED, INVALID_VALUE);
    REQUIRE(found->owner == owner || (!found->owner && type == CU_MEMORYTYPE_UNIFIED), INVALID_VALUE);
    return CUDA_SUCCESS;
}
static CUresult check_copy(const CUDA_MEMCPY3D *x, CUcontext to, CUcontext from) {
    REQUIRE(is_context(to) && is_context(from), INVALID_CONTEXT);
    REQUIRE(x->Depth == 1 && !x->reserved0 && !x->reserved1, INVALID_VALUE);
    REQUIRE(!(x->srcXInBytes | x->srcY | x->srcZ | x->srcLOD), INVALID_VALUE);
    REQUIRE(!(x->dstXInBytes | x->dstY | x->dstZ | x->dstLOD), INVALID_VALUE);
    REQUIRE(x->srcHeight >= x->Height && x->dstHeight >= x->Height, INVALID_VALUE);
    REQUIRE(x->srcDevice != x->dstDevice, INVALID_VALUE); /* the ends must not overlap */
    TRY(check_end(x->dstMemoryType, x->dstDevice, x->dstPitch, x->WidthInBytes, x->Height, to));
    return check_end(x->srcMemoryType, x->srcDevice, x->srcPitch, x->WidthInBytes, x->Height, from);
}
static CUresult copy(const CUDA_MEMCPY3D *x, CUcontext to, CUcontext from, CUstream stream) {
    OWN(stream, STREAM);
    TRY(check_copy(x, to, from));
    for (size_t row = 0; row < x->Height; row++)
        memcpy((char *)x->dstDevice + row * x->dstPitch, (char *)x->srcDevice + row * x->srcPitch,
               x->WidthInBytes);
    return CUDA_SUCCESS;
}
#define ROW(type, to, from, size) &(CUDA_MEMCPY3D){ \
    .dstMemoryType = type, .dstDevice = to, .dstPitch = size, .dstHeight = 1, \
    .srcMemoryType = type, .srcDevice = from, .srcPitch = size, .srcHeight = 1, \
    .WidthInBytes = size, .Height = 1, .Depth = 1}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT();
    return copy(ROW(CU_MEMORYTYPE_UNIFIED, to, from, size), CURRENT, CURRENT, stream);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
    IN_CONTEXT();
    return copy(ROW(CU_MEMORYTYPE_DEVICE, to, from, size), to_context, from_context, stream);
}
CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D *box, CUstream stream) {
    IN_CONTEXT();
    return copy(box, CURRENT, CURRENT, stream);
}
CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *box, CUstream stream) {
    IN_CONTEXT();
    CUDA_MEMCPY3D plain; /* it has reserved fields where the other has its contexts */
    _Static_assert(sizeof plain == sizeof *box, "the two have one layout");
    memcpy(&plain, box, sizeof plain), plain.reserved0 = plain.reserved1 = NULL;
    return copy(&plain, box->dstContext, box->srcContext, stream);
}

/* Streams and events */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    return MAKE(*stream, STREAM), CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT();
    OWN(stream, STREAM);
    return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT();
    if (!IS_DEFAULT(stream)) { OWN(stream, STREAM); }
    LIVE(event, EVENT);
    REQUIRE(event->seconds && !flags, INVALID_VALUE); /* it would wait for nothing */
    return CUDA_SUCCESS;
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(!(flags & ~CU_EVENT_DISABLE_TIMING), INVALID_VALUE);
    return MAKE(*event, EVENT), (*event)->timed = !flags, CUDA_SUCCESS;
}
static CUresult record(CUevent event) {
    struct timespec now;
    OWN(event, EVENT);
    clock_gettime(CLOCK_MONOTONIC, &now);
    return event->seconds = now.tv_sec + now.tv_nsec / 1e9, CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT();
    OWN(stream, STREAM);
    return record(event);
}
CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT();
    LIVE(event, EVENT);
    return CUDA_SUCCESS;
}
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT();
    OWN(start, EVENT);
    OWN(end, EVENT);
    REQUIRE(start->timed && end->timed && start->seconds && end->seconds, INVALID_HANDLE);
    return *milliseconds = (end->seconds - start->seconds) * 1e3, CUDA_SUCCESS;
}

/* Compiling and loading */

CUresult cuLinkCreate(unsigned count, CUjit_option *options, void **values, CUlinkState *made) {
    IN_CONTEXT();
    CUlinkState state;
    MAKE(state, LINK), state->target = capability();
    for (unsigned at = 0; at < count; at++) switch (options[at]) {
        case CU_JIT_ERROR_LOG_BUFFER: state->log = values[at]; break;
        case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: state->log_size = (size_t)values[at]; break;
        case CU_JIT_TARGET: state->target = (size_t)values[at]; break;
        default: REQUIRE(!"an option that it knows", INVALID_VALUE);
    }
    return *made = state, CUDA_SUCCESS;
}
CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void *ptx, size_t size,
                       const char *name, unsigned count, CUjit_option *options, void **values) {
    IN_CONTEXT();
    OWN(state, LINK);
    REQUIRE(type == CU_JIT_INPUT_PTX && !count && !state->cubin, INVALID_VALUE);
    REQUIRE(strnlen(ptx, size) == size - 1, INVALID_VALUE);
    if (load_ptx(ptx, state->log, state->log_size) < 0) return CUDA_ERROR_INVALID_PTX;
    char *suffix;
    int own = state->target % CU_COMPUTE_ACCELERATED_TARGET_BASE;
    const char *directive = strstr(ptx, ".target sm_");
    REQUIRE(directive, INVALID_PTX);
    REQUIRE(strtol(directive + strlen(".target sm_"), &suffix, 10) <= own, INVALID_PTX);
    REQUIRE(*suffix != 'a' || state->target == CU_TARGET_COMPUTE_90A, INVALID_PTX);
    state->cubin = malloc(state->size = sizeof CUBIN + 1 + size);
    memcpy(state->cubin, CUBIN, sizeof CUBIN), state->cubin[sizeof CUBIN] = own;
    return memcpy(state->cubin + sizeof CUBIN + 1, ptx, size), CUDA_SUCCESS;
}
CUresult cuLinkComplete(CUlinkState state, void **cubin, size_t *size) {
    IN_CONTEXT();
    OWN(state, LINK);
    REQUIRE(state->cubin, INVALID_VALUE);
    return *cubin = state->cubin, *size = state->size, CUDA_SUCCESS;
}
CUresult cuLinkDestroy(CUlinkState state) {
    IN_CONTEXT();
    OWN(state, LINK);
    if (state->cubin) explicit_bzero(state->cubin, state->size), free(state->cubin);
    return state->is.kind = DESTROYED, CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT();
    const char *cubin = image;
    REQUIRE(!memcmp(cubin, CUBIN, sizeof CUBIN), INVALID_IMAGE);
    REQUIRE(cubin[sizeof CUBIN] == capability(), NO_BINARY_FOR_GPU);
    MAKE(*module, MODULE), (*module)->number = load_ptx(cubin + sizeof CUBIN + 1, NULL, 0);
    return (*module)->number < 0 ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT();
    OWN(module, MODULE);
    return module->is.kind = DESTROYED, CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction *made, CUmodule module, const char *symbol) {
    IN_CONTEXT();
    OWN(module, MODULE);
    CUfunction function;
    MAKE(function, FUNCTION), function->module = module, function->symbol = strdup(symbol);
    function->shared_limit = DEFAULT_SHARED;
    function->arguments = count_arguments(module->number, symbol);
    REQUIRE(function->arguments >= 0, NOT_FOUND);
    REQUIRE(function->arguments <= MOST_ARGUMENTS, INVALID_IMAGE);
    return *made = function, CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT();
    OWN(function, FUNCTION);
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(0 <= value && value <= most_shared(), INVALID_VALUE);
    return function->shared_limit = value, CUDA_SUCCESS;
}

/* Kernels and graphs */

/* Checks a launch, and keeps it with a copy of its arguments. */
static CUresult take_kernel(struct work *work, const CUDA_KERNEL_NODE_PARAMS *x) {
    OWN(x->func, FUNCTION);
    OWN(x->func->module, MODULE);
    REQUIRE(x->gridDimX - 1 < INT32_MAX && x->gridDimY - 1 < 65535 && x->gridDimZ - 1 < 65535,
            INVALID_VALUE);
    REQUIRE((size_t)x->blockDimX * x->blockDimY * x->blockDimZ - 1 < 1024, INVALID_VALUE);
    REQUIRE(x->sharedMemBytes <= (unsigned)x->func->shared_limit, INVALID_VALUE);
    REQUIRE(x->kernelParams && !x->extra, INVALID_VALUE);
    *work = (struct work){CU_GRAPH_NODE_TYPE_KERNEL, *x, malloc(8 * x->func->arguments)};
    for (int at = 0; at < x->func->arguments; at++)
        work->arguments[at] = *(long long *)x->kernelParams[at];
    return CUDA_SUCCESS;
}
/* As on a GPU, a fault is reported by the calls after the launch, and for ever. */
static CUresult run(const struct work *work) {
    const CUDA_KERNEL_NODE_PARAMS *x = &work->kernel;
    OWN(x->func->module, MODULE);
    size_t regions[2 * MOST_ARGUMENTS] = {0};
    for (int at = 0; at < x->func->arguments; at++) {
        struct allocation *found = around(work->arguments[at]);
        if (found && (found->owner == CURRENT || !found->owner))
            regions[2 * at] = found->start, regions[2 * at + 1] = found->size;
    }
    unsigned sizes[] = {x->gridDimX,  x->gridDimY,  x->gridDimZ,      x->blockDimX,
                        x->blockDimY, x->blockDimZ, x->sharedMemBytes};
    if (run_kernel(x->func->module->number, x->func->symbol, sizes, work->arguments, regions) != 1)
        CURRENT->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
    IN_CONTEXT();
    OWN(stream, STREAM);
    struct work work;
    CUDA_KERNEL_NODE_PARAMS kernel = {function, grid_x, grid_y, grid_z, x, y, z, shared, arguments, extra};
    TRY(take_kernel(&work, &kernel));
    CUresult status = run(&work);
    return free(work.arguments), status;
}
CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(!flags, INVALID_VALUE);
    return MAKE(*graph, GRAPH), CUDA_SUCCESS;
}
/* Nodes that are not in one line could run at the same time. */
static CUresult append(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                       struct work work) {
    OWN(graph, GRAPH);
    REQUIRE(graph->count ? count == 1 && *after == graph->nodes[graph->count - 1] : !count,
            INVALID_VALUE);
    MAKE(*node, NODE), (*node)->graph = graph, (*node)->position = graph->count, (*node)->work = work;
    graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *node);
    return graph->nodes[graph->count++] = *node, CUDA_SUCCESS;
}
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *kernel) {
    IN_CONTEXT();
    struct work work;
    TRY(take_kernel(&work, kernel));
    return append(node, graph, after, count, work);
}
CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMCPY3D *box, CUcontext context) {
    IN_CONTEXT();
    TRY(check_copy(box, context, context));
    return append(node, graph, after, count, (struct work){CU_GRAPH_NODE_TYPE_MEMCPY, .copy = *box});
}
CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                   size_t count, CUevent event) {
    IN_CONTEXT();
    OWN(event, EVENT);
    struct work work = {CU_GRAPH_NODE_TYPE_EVENT_RECORD, .event = event};
    return append(node, graph, after, count, work);
}
CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT();
    OWN(graph, GRAPH);
    REQUIRE(!flags, INVALID_VALUE);
    MAKE(*made, EXECUTABLE), (*made)->graph = graph, (*made)->count = graph->count;
    (*made)->work = calloc(graph->count, sizeof(struct work));
    for (int at = 0; at < graph->count; at++) (*made)->work[at] = graph->nodes[at]->work;
    return CUDA_SUCCESS;
}
static CUresult check_update(CUgraphExec executable, CUgraphNode node, CUgraphNodeType type) {
    OWN(executable, EXECUTABLE);
    OWN(node, NODE);
    OWN(node->graph, GRAPH);
    REQUIRE(node->graph == executable->graph && node->work.type == type, INVALID_VALUE);
    return CUDA_SUCCESS;
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *kernel) {
    IN_CONTEXT();
    TRY(check_update(executable, node, CU_GRAPH_NODE_TYPE_KERNEL));
    return take_kernel(&executable->work[node->position], kernel);
}
CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMCPY3D *box, CUcontext context) {
    IN_CONTEXT();
    TRY(check_update(executable, node, CU_GRAPH_NODE_TYPE_MEMCPY));
    TRY(check_copy(box, context, context));
    REQUIRE(box->Height == 1 && node->work.copy.Height == 1, INVALID_VALUE);
    return executable->work[node->position].copy = *box, CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT();
    OWN(executable, EXECUTABLE);
    OWN(stream, STREAM);
    for (struct work *x = executable->work; x < executable->work + executable->count; x++) {
        if (x->type == CU_GRAPH_NODE_TYPE_KERNEL) TRY(run(x));
        else if (x->type == CU_GRAPH_NODE_TYPE_MEMCPY) TRY(copy(&x->copy, CURRENT, CURRENT, stream));
        else TRY(record(x->event));
    }
    return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT();
    OWN(executable, EXECUTABLE);
    return executable->is.kind = DESTROYED, free(executable->work), CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT();
    OWN(graph, GRAPH);
    return graph->is.kind = DESTROYED, CUDA_SUCCESS;
}

/* cuda-bindings finds every other function through this one, by its name without a version. */
CUresult cuGetProcAddress(const char *symbol, void **function, int wanted, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
#define FIND(name) if (!strcmp(symbol, #name)) *function = (void *)name;
    *function = NULL;
    if (wanted > version()) return CUDA_ERROR_INVALID_VALUE;
    FIND(cuInit) FIND(cuDriverGetVersion) FIND(cuGetErrorString) FIND(cuGetProcAddress)
    FIND(cuDeviceGetCount) FIND(cuDeviceGet) FIND(cuDeviceGetName) FIND(cuDeviceTotalMem)
    FIND(cuDeviceGetAttribute) FIND(cuDevicePrimaryCtxRetain) FIND(cuDeviceCanAccessPeer)
    FIND(cuCtxPushCurrent) FIND(cuCtxPopCurrent) FIND(cuCtxEnablePeerAccess)
    FIND(cuMemAlloc) FIND(cuMemHostAlloc) FIND(cuMemFree) FIND(cuMemcpyAsync)
    FIND(cuMemcpyPeerAsync) FIND(cuMemcpy3DAsync) FIND(cuMemcpy3DPeerAsync)
    FIND(cuStreamCreate) FIND(cuStreamSynchronize) FIND(cuStreamWaitEvent)
    FIND(cuEventCreate) FIND(cuEventRecord) FIND(cuEventSynchronize) FIND(cuEventElapsedTime)
    FIND(cuLinkCreate) FIND(cuLinkAddData) FIND(cuLinkComplete) FIND(cuLinkDestroy)
    FIND(cuModuleLoadData) FIND(cuModuleUnload) FIND(cuModuleGetFunction)
    FIND(cuFuncSetAttribute) FIND(cuLaunchKernel) FIND(cuGraphCreate) FIND(cuGraphDestroy)
    FIND(cuGraphAddKernelNode) FIND(cuGraphAddMemcpyNode) FIND(cuGraphAddEventRecordNode)
    FIND(cuGraphExecKernelNodeSetParams) FIND(cuGraphExecMemcpyNodeSetParams)
    FIND(cuGraphLaunch) FIND(cuGraphExecDestroy)
    if (!strcmp(symbol, "cuGraphInstantiateWithFlags")) *function = (void *)cuGraphInstantiate;
    if (wanted < 13000) FIND(cuCtxSynchronize) /* from then on, the name takes a context */
    if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* libhwloc is opened at run time, because a host with one node needs none. */
#include "daemon/transport/verbs/locality.h"

#include <dlfcn.h>
#include <errno.h>
#include <hwloc.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NODES_MAX 64
#define DEVICE_NAME_SIZE 64

struct locality {
    size_t count;
    struct placed_adapter {
        char name[DEVICE_NAME_SIZE];
        uint64_t nodes;
    } adapters[];
};

#define HWLOC_CALLS(X)          \
    X(bitmap_isset)             \
    X(get_obj_by_depth)         \
    X(topology_destroy)         \
    X(topology_init)            \
    X(topology_load)            \
    X(topology_set_components)  \
    X(topology_set_flags)       \
    X(topology_set_type_filter) \
    X(topology_set_xml)

#define POINTER_TO(name) typeof(hwloc_##name) *(name);
static struct {
    HWLOC_CALLS(POINTER_TO)
} hwloc;

static char library_problem[256];

static void *find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        snprintf(library_problem, sizeof(library_problem), "it lacks %s", name);
    return function;
}

static void open_library(void)
{
    void *library = dlopen("libhwloc.so.15", RTLD_NOW);
    if (!library) {
        snprintf(library_problem, sizeof(library_problem), "%s", dlerror());
        return;
    }
#define FIND(name) hwloc.name = find(library, "hwloc_" #name);
    HWLOC_CALLS(FIND)
}

/* The kernel lists its nodes as "0", "0-1" or "0,8". Without NUMA it has no such file. */
static bool has_several_nodes(void)
{
    char nodes[16] = "";
    FILE *file = fopen("/sys/devices/system/node/online", "re");
    bool has_several = file && fgets(nodes, sizeof(nodes), file) && strpbrk(nodes, ",-");
    if (file)
        fclose(file);
    return has_several;
}

/* Of these, x86 would run the thread on every core, and the rest would start GPUs' drivers. */
static void leave_out_needless_components(hwloc_topology_t topology)
{
    static const char *const names[] = {"x86", "cuda", "nvml", "rsmi", "opencl", "levelzero", "gl"};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        hwloc.topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, names[i]);
}

static bool discover(hwloc_topology_t topology, const char *file, struct error *error)
{
    leave_out_needless_components(topology);
    /* Clients may use nodes that the daemon's cpuset lacks. */
    hwloc.topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc.topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE,
                                   HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    hwloc.topology_set_type_filter(topology, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    /* hwloc reads the variable itself too, but passes over a bad file in silence. */
    if ((!file || hwloc.topology_set_xml(topology, file) == 0) &&
        hwloc.topology_load(topology) == 0)
        return true;
    if (file)
        return error_set_errno(error, errno, "hwloc cannot load %s, which HWLOC_XMLFILE names",
                               file);
    return error_set_errno(error, errno, "hwloc cannot read this host's topology");
}

/* An adapter above every socket is one whose place the firmware does not tell. */
static uint64_t nodes_of_socket(const struct hwloc_obj *object)
{
    while (object && object->type != HWLOC_OBJ_PACKAGE)
        object = object->parent;
    if (!object)
        return ALL_NODES;
    uint64_t nodes = 0;
    for (unsigned node = 0; node < NODES_MAX; node++)
        if (hwloc.bitmap_isset(object->nodeset, node))
            nodes |= 1ULL << node;
    return nodes ?: ALL_NODES;
}

static struct locality *list_adapters(const struct hwloc_obj *first, struct error *error)
{
    size_t room = 0;
    for (const struct hwloc_obj *device = first; device; device = device->next_cousin)
        room++;
    struct locality *locality = calloc(1, sizeof(*locality) + room * sizeof(*locality->adapters));
    if (!locality) {
        error_no_memory(error);
        return NULL;
    }
    for (const struct hwloc_obj *device = first; device; device = device->next_cousin) {
        if (device->attr->osdev.type != HWLOC_OBJ_OSDEV_OPENFABRICS || !device->name)
            continue;
        struct placed_adapter *adapter = &locality->adapters[locality->count++];
        snprintf(adapter->name, sizeof(adapter->name), "%s", device->name);
        adapter->nodes = nodes_of_socket(device);
    }
    return locality;
}

struct locality *locality_load(struct error *why_not)
{
    const char *file = getenv("HWLOC_XMLFILE");
    if (file && !*file)
        file = NULL;
    if (!file && !has_several_nodes())
        return list_adapters(NULL, why_not);

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    if (*library_problem) {
        error_set(why_not, STATUS_FAILED_PRECONDITION,
                  "finding the rails near a tensor needs libhwloc (%s): install hwloc 2.1 or later",
                  library_problem);
        return NULL;
    }
    hwloc_topology_t topology;
    if (hwloc.topology_init(&topology) != 0) {
        error_no_memory(why_not);
        return NULL;
    }
    struct locality *locality = NULL;
    if (discover(topology, file, why_not))
        locality =
            list_adapters(hwloc.get_obj_by_depth(topology, HWLOC_TYPE_DEPTH_OS_DEVICE, 0), why_not);
    hwloc.topology_destroy(topology);
    return locality;
}

void locality_free(struct locality *locality)
{
    free(locality);
}

uint64_t locality_nodes_near(const struct locality *locality, const char *device)
{
    for (size_t i = 0; locality && i < locality->count; i++)
        if (strcmp(locality->adapters[i].name, device) == 0)
            return locality->adapters[i].nodes;
    return ALL_NODES;
}

/* Containers' usual seccomp profiles refuse the call. */
uint64_t locality_node_of(const void *address)
{
    int node = NODES_MAX;
    long failure = syscall(SYS_get_mempolicy, &node, NULL, 0UL, address,
                           (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR));
    return failure || node >= NODES_MAX ? ALL_NODES : 1ULL << node;
}

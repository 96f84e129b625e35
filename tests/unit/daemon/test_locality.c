/* Adapters' places, in topologies of eight-GPU hosts that the real hwloc loads. */
#include "daemon/transport/verbs/locality.h"
#include "tests/unit/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define SOCKETS 2
#define NODES_MAX 8
#define ADAPTERS 8
#define NOWHERE (-1)

struct host {
    int nodes_per_socket;
    int node_numbers[NODES_MAX];
    int places[ADAPTERS]; /* of mlx5_0 and so on, as positions in node_numbers */
    uint64_t near[ADAPTERS];
};

static const struct host hosts[] = {
    /* One node and four adapters on each socket. */
    {1, {0, 1}, {0, 0, 0, 0, 1, 1, 1, 1}, {1, 1, 1, 1, 2, 2, 2, 2}},
    /* Four nodes on each socket, of which every other has two adapters, and not in order. */
    {4,
     {0, 1, 2, 3, 4, 5, 6, 7},
     {3, 3, 1, 1, 7, 7, 5, 5},
     {0x0f, 0x0f, 0x0f, 0x0f, 0xf0, 0xf0, 0xf0, 0xf0}},
    /* Numbers with a gap, as on POWER9, and adapters dealt to the sockets in turn. */
    {1, {0, 8}, {0, 1, 0, 1, 0, 1, 0, 1}, {1, 256, 1, 256, 1, 256, 1, 256}},
    /* A virtual machine that does not say where some adapters are. */
    {1,
     {0, 1},
     {NOWHERE, NOWHERE, NOWHERE, NOWHERE, 0, 0, 1, 1},
     {ALL_NODES, ALL_NODES, ALL_NODES, ALL_NODES, 1, 1, 2, 2}},
};

static FILE *xml;
static struct error error;

/* Each node has one CPU, whose number is the node's position. */
static void open_object(const struct host *host, const char *type, int index, int first, int count)
{
    unsigned cpus = ((1U << count) - 1) << first;
    unsigned nodes = 0;
    for (int i = first; i < first + count; i++)
        nodes |= 1U << host->node_numbers[i];
    fprintf(xml,
            "<object type=\"%s\" os_index=\"%d\" cpuset=\"0x%x\" complete_cpuset=\"0x%x\" "
            "nodeset=\"0x%x\" complete_nodeset=\"0x%x\">\n",
            type, index, cpus, cpus, nodes, nodes);
}

static void close_object(void)
{
    fputs("</object>\n", xml);
}

/* Each sits behind a host bridge, and has a network interface too. */
static void add_adapters(const struct host *host, int place)
{
    for (int i = 0; i < ADAPTERS; i++)
        if (host->places[i] == place)
            fprintf(xml,
                    "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" "
                    "bridge_pci=\"0000:[1%d-1%d]\">\n"
                    "<object type=\"PCIDev\" pci_busid=\"0000:1%d:00.0\" "
                    "pci_type=\"0207 [15b3:1021] [15b3:0041] 00\">\n"
                    "<object type=\"OSDev\" name=\"ib%d\" osdev_type=\"2\"/>\n"
                    "<object type=\"OSDev\" name=\"mlx5_%d\" osdev_type=\"3\"/>\n"
                    "</object>\n</object>\n",
                    i, i, i, i, i);
}

static void add_node(const struct host *host, int place)
{
    open_object(host, "Group", place, place, 1);
    open_object(host, "NUMANode", host->node_numbers[place], place, 1);
    close_object();
    open_object(host, "PU", place, place, 1);
    close_object();
    add_adapters(host, place);
    close_object();
}

static void start_file(void)
{
    int fd = memfd_create("topology", 0);
    ck_assert_ptr_nonnull(xml = fdopen(fd, "w"));
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    setenv("HWLOC_XMLFILE", path, true);
}

static struct locality *load_file(void)
{
    fflush(xml);
    struct locality *locality = locality_load(&error);
    fclose(xml);
    return locality;
}

START_TEST(adapters_are_near_the_nodes_of_their_socket)
{
    const struct host *host = &hosts[_i];
    int each = host->nodes_per_socket;
    start_file();
    fputs("<?xml version=\"1.0\"?>\n<topology version=\"2.0\">\n", xml);
    open_object(host, "Machine", 0, 0, SOCKETS * each);
    for (int socket = 0; socket < SOCKETS; socket++) {
        open_object(host, "Package", socket, socket * each, each);
        for (int place = socket * each; place < (socket + 1) * each; place++)
            add_node(host, place);
        close_object();
    }
    add_adapters(host, NOWHERE);
    close_object();
    fputs("</topology>\n", xml);

    struct locality *locality = load_file();
    ck_assert_msg(locality, "%s", error.message);
    for (int i = 0; i < ADAPTERS; i++) {
        char name[32];
        snprintf(name, sizeof(name), "mlx5_%d", i);
        ck_assert_uint_eq(locality_nodes_near(locality, name), host->near[i]);
    }
    ck_assert_uint_eq(locality_nodes_near(locality, "rxe0"), ALL_NODES);
    ck_assert_uint_eq(locality_nodes_near(locality, "ib7"), ALL_NODES);
    locality_free(locality);
}

START_TEST(a_bad_topology_is_named_and_leaves_every_adapter_near)
{
    start_file();
    fputs("no topology\n", xml);
    struct locality *locality = load_file();
    ck_assert_ptr_null(locality);
    ck_assert_ptr_nonnull(strstr(error.message, "HWLOC_XMLFILE"));
    ck_assert_uint_eq(locality_nodes_near(locality, "mlx5_0"), ALL_NODES);
}

START_TEST(a_page_has_one_node_and_an_unmapped_address_has_all)
{
    uint64_t node = locality_node_of(&error);
    ck_assert(node == ALL_NODES || __builtin_popcountll(node) == 1);
    ck_assert_uint_eq(locality_node_of(NULL), ALL_NODES);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, adapters_are_near_the_nodes_of_their_socket, 0, ARRAY_SIZE(hosts));
    tcase_add_test(tests, a_bad_topology_is_named_and_leaves_every_adapter_near);
    tcase_add_test(tests, a_page_has_one_node_and_an_unmapped_address_has_all);
}

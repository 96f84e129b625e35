/* Which adapters serve a GPU, and what `doctor` says of it, on models of sysfs. */
#include "common/json.h"
#include "daemon/doctor/gpu_checks.h"
#include "tests/unit/suite.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define ADAPTERS 4
#define SWITCH "pci0000:15/0000:15:01.0/0000:16:00.0/"
#define UNDER_SWITCH(port, device) SWITCH "0000:17:0" port ".0/0000:" device
#define GPU_IN_SWITCH UNDER_SWITCH("0", "18:00.0")

static const struct host {
    const char *gpu;
    const char *adapters[ADAPTERS];
    rail_set nearest;
    const char *phrase;
} hosts[] = {
    /* Both ports of the card beside it, and not those on other switches or sockets. */
    {GPU_IN_SWITCH,
     {"pci0000:97/0000:97:01.0/0000:98:00.0", UNDER_SWITCH("1", "19:00.0"),
      "pci0000:15/0000:15:02.0/0000:20:00.0", UNDER_SWITCH("1", "19:00.1")},
     0xa,
     "0000:18:00.0, nearest to mlx5_1:1, mlx5_3:1: staged, as gpu.direct = no; gpu.direct = yes "
     "would"},
    /* Switches under a switch: the deeper one counts. */
    {UNDER_SWITCH("0", "18:00.0/0000:19:00.0/0000:1a:00.0"),
     {UNDER_SWITCH("1", "21:00.0"), UNDER_SWITCH("0", "18:00.0/0000:19:04.0/0000:1b:00.0")},
     0x2,
     "nearest to mlx5_1:1:"},
    /* Another root port of the same host bridge, whose name begins alike. */
    {GPU_IN_SWITCH, {"pci0000:15/0000:15:01.1/0000:20:00.0"}, 0, "only the CPU joins it"},
    /* Virtual machines, with one flat bus or with a bus for each device. */
    {"pci0000:00/0000:00:05.0",
     {"pci0000:00/0000:00:06.0", "pci0000:00/0000:00:07.0"},
     0x3,
     "at an unknown distance from mlx5_0:1, mlx5_1:1"},
    {"LNXSYSTM:00/VMBUS:01/a/pci0001:00/0001:00:00.0",
     {"LNXSYSTM:00/VMBUS:01/b/pci0101:00/0101:00:00.0"},
     0x1,
     "gpu.direct = yes may"},
    /* An adapter with no place is tried only if none is known to be near. */
    {GPU_IN_SWITCH, {"virtual/a", "pci0000:97/0000:97:01.0/0000:98:00.0"}, 0x1, "unknown distance"},
    {GPU_IN_SWITCH, {"virtual/a", UNDER_SWITCH("1", "19:00.0")}, 0x2, "nearest to mlx5_1:1"},
    {GPU_IN_SWITCH, {NULL}, 0, "uses no RDMA port"},
};

static char root[] = "/tmp/tensord-sysfs-XXXXXX";
static struct gpu_findings findings;
static struct settings settings;
static struct context context = {.settings = &settings};
static json_t *checks;

static void make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
}

static void add_file(const char *folder, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/devices/%s/%s", root, folder, name);
    make_folders(path);
    FILE *file = fopen(path, "we");
    fprintf(file, "%s\n", text);
    fclose(file);
}

static void add_link(const char *folder, const char *name, const char *place)
{
    char target[PATH_MAX];
    char link[PATH_MAX];
    snprintf(target, sizeof(target), "%s/devices/%s", root, place);
    snprintf(link, sizeof(link), "%s/%s", folder, name);
    make_folders(link);
    ck_assert_int_eq(symlink(target, link), 0);
}

static void add_device(const char *place, const char *vendor, const char *class)
{
    add_file(place, "vendor", vendor);
    add_file(place, "class", class);
    add_link(root, strrchr(place, '/') + 1, place);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *where)
{
    (void)facts, (void)kind, (void)where;
    return remove(path);
}

static void look_at(const struct host *host)
{
    ck_assert_ptr_nonnull(mkdtemp(root));
    add_device(host->gpu, "0x10de", "0x030200");
    add_device("pci0000:02/0000:02:01.0/0000:03:00.0", "0x1a03", "0x030000"); /* the console's */
    add_device("pci0000:02/0000:02:02.0/0000:04:00.0", "0x10de", "0x068000"); /* an NVSwitch */
    for (size_t i = 0; i < ADAPTERS && host->adapters[i]; i++) {
        struct gpu_rail *item = &findings.rails.items[findings.rails.count++];
        item->rail.port = 1;
        snprintf(item->rail.device, sizeof(item->rail.device), "mlx5_%zu", i);
        snprintf(item->folder, sizeof(item->folder), "%s/class/mlx5_%zu", root, i);
        add_device(host->adapters[i], "0x15b3", "0x020700");
        add_link(item->folder, "device", host->adapters[i]);
    }
    findings.able = ALL_RAILS;
    gpus_find(&findings, root);
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    ck_assert_uint_eq(findings.count, 1);
}

static void expect(bool is_ok, const char *path, const char *phrase)
{
    json_decref(checks);
    checks = json_array();
    check_gpus(&findings, &context, checks);
    const json_t *check = json_array_get(checks, 0);
    const char *detail = json_string_value(json_object_get(check, "detail"));
    ck_assert_msg(strstr(detail, phrase), "%s", detail);
    ck_assert_int_eq(json_is_true(json_object_get(check, "ok")), is_ok);
    ck_assert_str_eq(json_string_value(json_object_get(check, "path")), path);
    ck_assert_uint_eq(json_array_size(json_object_get(check, "adapters")),
                      __builtin_popcount(findings.gpus[0].nearest.rails));
}

START_TEST(the_nearest_adapters_share_the_longest_pci_path)
{
    look_at(&hosts[_i]);
    ck_assert_uint_eq(findings.gpus[0].nearest.rails, hosts[_i].nearest);
    expect(true, "staged", hosts[_i].phrase);
    settings.gpu.direct = GPU_DIRECT_YES;
    if (hosts[_i].nearest)
        expect(true, "unproven", "direct once it passes a proof");
    else
        expect(false, "staged", hosts[_i].phrase);
}

START_TEST(adapters_without_support_are_a_fault_only_with_the_path_switched_on)
{
    look_at(&hosts[0]);
    findings.able = ~hosts[0].nearest;
    expect(true, "staged", "cannot register a dma-buf; the direct path needs");
    settings.gpu.direct = GPU_DIRECT_REQUIRED;
    expect(false, "staged", "cannot register a dma-buf");
}

START_TEST(clients_proofs_decide_the_path)
{
    look_at(&hosts[0]);
    settings.gpu.direct = GPU_DIRECT_YES;
    struct gpu *gpu = gpu_new(&context, &findings.gpus[0].address);
    gpu_note_failure(gpu, "mlx5_1:1: wrong bytes");
    expect(false, "staged", "a proof failed: mlx5_1:1: wrong bytes");
    gpu->proven[gpu->proven_count++] = rail_name(&findings.rails.items[3].rail);
    expect(false, "direct", "direct through mlx5_3:1; a proof failed");
    gpu_note_failure(gpu, "");
    expect(true, "direct", "direct through mlx5_3:1");
    gpu_free(gpu);
}

START_TEST(addresses_are_spelled_as_in_sysfs)
{
    struct pci_address address;
    struct error error;
    ck_assert(pci_address_parse(bytes_of_string("00000000:3B:00.0"), &address, &error));
    ck_assert_str_eq(address.text, "0000:3b:00.0");
    static const char *const wrong[] = {"", "3b:00.0", "0000:3b:00.8", "0000:3b:00.0/..",
                                        "-1:0:0.0"};
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
        ck_assert(!pci_address_parse(bytes_of_string(wrong[i]), &address, &error));
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_nearest_adapters_share_the_longest_pci_path, 0,
                        ARRAY_SIZE(hosts));
    tcase_add_test(tests, adapters_without_support_are_a_fault_only_with_the_path_switched_on);
    tcase_add_test(tests, clients_proofs_decide_the_path);
    tcase_add_test(tests, addresses_are_spelled_as_in_sysfs);
}

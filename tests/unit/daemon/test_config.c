#include "daemon/config/config.h"
#include "daemon/config/host.h"
#include "daemon/config/ini_file.h"
#include "daemon/config/keys.h"
#include "tests/unit/suite.h"

#include <ftw.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static char folder[] = "/tmp/tensord-config-XXXXXX";
static struct settings settings;
static struct error error;

static void enter_folder(void)
{
    ck_assert(mkdtemp(folder) && chdir(folder) == 0 && mkdir("etc", 0700) == 0);
    clearenv();
    setenv("HOME", "/home/someone", true);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void leave_folder(void)
{
    config_free(&settings);
    nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_bytes(const char *path, const void *data, size_t size)
{
    FILE *file = fopen(path, "w");
    ck_assert(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

static void write_text(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

/* Loads `text`, or with NULL, the file as it is. */
static bool load(const char *text, const char *override)
{
    config_free(&settings);
    if (text)
        write_text("etc/t.ini", text);
    struct config_source source = {
        .file = "etc/t.ini", .overrides = &override, .override_count = override != NULL};
    return config_load(&source, &settings, &error);
}

#define assert_loads(text, override) ck_assert_msg(load(text, override), "%s", error.message)

static const char *const spellings[] = {
    "[daemon]\nname=a\ntransport=tcp\n[limits]\nmemory=64G\n[peers]\nB=[::1]:7\n",
    "\xEF\xBB\xBF[daemon]\r\nname=a\r\ntransport=tcp\r\n[limits]\r\nmemory=64G\r\n[peers]\r\nB=[::"
    "1]:7",
    "[daemon]\rname=a\rtransport=tcp\r[limits]\rmemory=64G\r[peers]\rB=[::1]:7\r\r",
    "[Daemon]\nNAME=a\nTransport=TCP\n[ LIMITS ]\nMemory=64g\n[Peers]\nB=[::1]:7\n",
    "  [daemon]\n\tname = a \n\t  transport\t=\ttcp\n  [limits]\n   memory = 64 GiB\n [peers]\n  "
    "B: [::1]:7",
    "[\"daemon\"]\nname=\"a\"\ntransport='tcp'\n[limits]\n\"memory\" = "
    "\"64G\"\n[peers]\nB=\"[::1]:7\";x\n",
    "# it's\n[daemon];x\nname=a # it's\ntransport=tcp\t;\"\n[limits] # x\nmemory=64G ; "
    "x=1\n[peers]\nB=[::1]:7 #",
    u8"[daemon]\nname\u00A0=\u00A0\u201Ca\u201D\ntransport=tcp\n\uFEFF[limits]\nmemory=64\u00A0G\n["
    u8"peers]\nB=[::1]:7",
    "[daemon]\nname=a\n[peers]\n[limits]\nmemory=64G\n[daemon]\nname=a\ntransport=tcp\n[peers]\nB=["
    "::1]:7",
};

static void assert_is_the_sample(void)
{
    ck_assert_str_eq(settings.name, "a");
    ck_assert_int_eq(settings.transport, TRANSPORT_TCP);
    ck_assert_uint_eq(settings.limits.memory, 64 * GIB);
    ck_assert_uint_eq(settings.limits.memory_per_user, 64 * GIB);
    ck_assert_uint_eq(settings.peer_count, 1);
    ck_assert_str_eq(settings.peers[0].name, "B");
    ck_assert_str_eq(settings.peers[0].address, "[::1]:7");
}

START_TEST(every_spelling_reads_the_same)
{
    assert_loads(spellings[_i], NULL);
    assert_is_the_sample();
}
END_TEST

START_TEST(a_choice_of_yes_or_no_is_spelled_as_a_flag_is)
{
    assert_loads("[gpu]\ndirect = True", NULL);
    ck_assert_str_eq(gpu_direct_names[settings.gpu.direct], "yes");
    assert_loads("[gpu]\ndirect = off", NULL);
    ck_assert_str_eq(gpu_direct_names[settings.gpu.direct], "no");
    ck_assert(!load("[daemon]\ntransport = on", NULL));
}
END_TEST

START_TEST(reads_utf16_in_either_order)
{
    uint8_t wide[256] = {_i ? 0xFE : 0xFF, _i ? 0xFF : 0xFE};
    size_t size = 2;
    for (const char *at = spellings[0]; *at; at++, size += 2)
        wide[size + _i] = (uint8_t)*at;
    write_bytes("etc/t.ini", wide, size);
    assert_loads(NULL, NULL);
    assert_is_the_sample();

    write_bytes("etc/t.ini", wide + 2, size - 2);
    ck_assert(!load(NULL, NULL));
    ck_assert_str_eq(error.message,
                     "etc/t.ini:1: there is a NUL byte; save the file as UTF-8 text");
}
END_TEST

static bool load_long(const char *format_start, int width, const char *end)
{
    char *text;
    ck_assert_int_gt(asprintf(&text, "%s%*s", format_start, width, end), 0);
    bool ok = load(text, NULL);
    free(text);
    return ok;
}

START_TEST(long_lines_and_titles_stay_whole)
{
    ck_assert(load_long("[tcp]\n;", MIB, "encrypt = no"));
    ck_assert(settings.tcp.encrypt);
    ck_assert(load_long("[rdma]\ndevice = a,", 100000, "b"));
    ck_assert_str_eq(settings.rdma.device.items[1], "b");
    for (int width = 180; width < 200; width++) { /* around inih's own limit */
        ck_assert(load_long("[rdma]\ndevice = a,", width, "b"));
        ck_assert_str_eq(settings.rdma.device.items[1], "b");
    }
    ck_assert(load_long("[peers]\na", 254, "= host"));
    ck_assert(load_long("[namespace a", 200, "b]"));
    ck_assert_uint_eq(strlen(settings.grants[0].space), 200);
    ck_assert(!load_long("[rdma]\ndevice = a,", INI_LINE_SIZE_MAX, "b"));
    ck_assert_str_eq(error.message, "etc/t.ini:2: the line is longer than 256 KiB");
    ck_assert(!load_long("", INI_FILE_SIZE_MAX + 1, ""));
    ck_assert_str_eq(error.message, "etc/t.ini is larger than 4 MiB");
}
END_TEST

static const struct {
    const char *text, *override, *message;
} mistakes[] = {
    {"[daemon]\r\n\r\nlisen = x", NULL,
     "t.ini:3: unknown key \"lisen\" in [daemon]; did you mean listen in [daemon]?"},
    {"[daemon]\nmemory = 1G", NULL, "did you mean memory in [limits]?"},
    {"[daemon]\nkey = x", NULL, "did you mean key_file in [daemon]?"},
    {"[limits]\nmax_clients = 1", NULL, "did you mean clients in [limits]?"},
    {"[namespace x]\nuser = a", NULL, "did you mean users in [namespace x]?"},
    {"\n[limit]", NULL, "t.ini:2: unknown section [limit]; did you mean [limits]?"},
    {"[namspace x]", NULL, "did you mean [namespace NAME]?"},
    {"[namespace]", NULL, "needs a name"},
    {"name = a", NULL, "t.ini:1: \"name\" comes before any section"},
    {"[daemon", NULL, "t.ini:1: expected [SECTION]"},
    {"[daemon]\nname = \"a", NULL, "t.ini:2: a quote is not closed"},
    {"[daemon]\nname = a\nName = b", NULL,
     "t.ini:3: daemon.name already has another value, at etc/t.ini:2"},
    {"[daemon]\nkey_file =", NULL, "t.ini:2: daemon.key_file: the value is missing"},
    {"[daemon]\ntransport = ib", NULL, "daemon.transport: \"ib\" is not auto, rdma or tcp"},
    {"[daemon]\nlisten = [::1]:70000", NULL, "t.ini:2: daemon.listen: "},
    {"[daemon]\nadvertise = 0.0.0.0", NULL, "nobody can dial"},
    {"[daemon]\nsocket_mode = 0680", NULL, "is not an octal mode"},
    {"[peers]\nb 127.0.0.1:7470", NULL, "t.ini:2: expected KEY = VALUE"},
    {"[peers]\nb:7470", NULL, "t.ini:2: expected KEY = VALUE"},
    {"[peers]\nb =", NULL, "t.ini:2: peers.b: "},
    {"[peers]\nLocal = b", NULL, "cannot be named \"local\""},
    {"[rdma]\nmtu = 1500", NULL, "is not 256, 512, 1024, 2048 or 4096"},
    {"[rdma]\nqueue_depth = 15", NULL, "below the minimum, 16"},
    {"[rdma]\nservice_level = 16", NULL, "above the maximum, 15"},
    {"[tcp]\nencrypt = maybe", NULL, "is not yes or no"},
    {"[limits]\nmemory = 1,5G", NULL, "t.ini:2: limits.memory: \"1,5G\" is not a size"},
    {"", "limits.memory", "--set limits.memory: expected SECTION.KEY=VALUE"},
    {"", "memory=1G", "did you mean limits.memory?"},
    {"", "tcp.stream=1", "--set tcp.stream=1: unknown key"},
    {"", "timeouts.peer=soon",
     "--set timeouts.peer=soon: timeouts.peer: \"soon\" is not a duration"},
};

START_TEST(a_mistake_is_named_with_its_place)
{
    ck_assert(!load(mistakes[_i].text, mistakes[_i].override));
    ck_assert_msg(strstr(error.message, mistakes[_i].message), "%s", error.message);
}
END_TEST

START_TEST(defaults)
{
    assert_loads("", NULL);
    ck_assert_str_eq(settings.listen, "127.0.0.1:7470");
    ck_assert_str_eq(settings.key_file, "/home/someone/.config/tensord/cluster.key");
    ck_assert(settings.key_file_is_default && settings.socket_is_default && settings.tcp.encrypt);
    ck_assert(!settings.metrics && !settings.advertise);
    ck_assert_int_eq(settings.timeouts.peer, 5 * SECOND);
    ck_assert_int_eq(settings.rdma.gid_index, SETTING_AUTO);
    ck_assert_uint_eq(settings.rdma.chunk_size, 0);
    ck_assert_uint_gt(settings.limits.memory, 0);
    ck_assert_int_eq(settings.socket_mode, 0600);
    assert_loads("", "daemon.socket=/run/tensord/tensord.sock");
    ck_assert_int_eq(settings.socket_mode, 0666);
    assert_loads("[daemon]\nsocket-group = staff", "daemon.socket=/run/tensord/tensord.sock");
    ck_assert_int_eq(settings.socket_mode, 0660);
}
END_TEST

START_TEST(sources_outrank_each_other)
{
    setenv("RDMA_QP_MTU", "256", true);
    assert_loads("", NULL);
    ck_assert_int_eq(settings.rdma.mtu, 256);
    setenv("RDMA_MTU", "512", true);
    assert_loads("", NULL);
    ck_assert_int_eq(settings.rdma.mtu, 512);
    assert_loads("[rdma]\nmtu = 1024", NULL);
    ck_assert_int_eq(settings.rdma.mtu, 1024);
    assert_loads("[rdma]\nmtu = 1024", "RDMA.MTU = 2K");
    ck_assert_int_eq(settings.rdma.mtu, 2048);
    setenv("RDMA_SL", "19", true);
    ck_assert(!load("", NULL));
    ck_assert_str_eq(error.message, "RDMA_SL: rdma.service_level: \"19\" is above the maximum, 15");
}
END_TEST

START_TEST(names_may_hold_dots_and_spaces)
{
    assert_loads("[Namespace \"Run.1\"]\ngroups = \"domain users\", b c",
                 "namespace.Run.1.users=*");
    ck_assert_uint_eq(settings.grant_count, 1);
    ck_assert_str_eq(settings.grants[0].space, "Run.1");
    ck_assert_str_eq(settings.grants[0].users.items[0], "*");
    ck_assert_uint_eq(settings.grants[0].groups.count, 3);
    ck_assert_str_eq(settings.grants[0].groups.items[0], "domain users");
    assert_loads("[namespace a]\ngroups = \"domain users\"", "peers.b.example=127.0.0.2");
    ck_assert_str_eq(settings.peers[0].name, "b.example");
    ck_assert_uint_eq(settings.grants[0].groups.count, 1);
    assert_loads("[rdma]\ndevice = \"a,b\"", NULL);
    ck_assert_uint_eq(settings.rdma.device.count, 2);
}
END_TEST

START_TEST(paths_start_from_the_file)
{
    assert_loads("[daemon]\nkey_file = \"a #1.key\"\nsocket = ~/s#1", NULL);
    ck_assert_str_eq(settings.key_file, "etc/a #1.key");
    ck_assert(!settings.key_file_is_default);
    ck_assert_str_eq(settings.socket, "/home/someone/s#1");
    assert_loads("", "daemon.key_file=a.key");
    ck_assert_str_eq(settings.key_file, "a.key");
}
END_TEST

START_TEST(the_credential_stands_for_the_system_key)
{
    setenv("CREDENTIALS_DIRECTORY", "etc", true);
    setenv("RUNTIME_DIRECTORY", ".", true);
    write_text("etc/cluster.key", "");
    assert_loads("", NULL);
    ck_assert_str_eq(settings.key_file, "etc/cluster.key");
    ck_assert(!settings.key_file_is_default);
    write_text("cluster.key", "");
    assert_loads("", "daemon.key_file=/etc/tensord/cluster.key");
    ck_assert_str_eq(settings.key_file, "./cluster.key");
    assert_loads("", "daemon.key_file=/other.key");
    ck_assert_str_eq(settings.key_file, "/other.key");
}
END_TEST

START_TEST(what_is_printed_loads_the_same)
{
    struct settings first;
    assert_loads("[daemon]\nname = \"a ;b\"\nmetrics = [::]:1\n[rdma]\ndevice = a b\nport = 2\n"
                 "[limits]\nmemory = 1GB\n[timeouts]\nttl = 1.5\n[namespace 'x #']\ngroups = 'a b'",
                 NULL);
    first = settings;
    settings = (struct settings){0};
    FILE *file = fopen("etc/t.ini", "w");
    config_print(file, &first);
    fclose(file);
    assert_loads(NULL, NULL);
    for (size_t i = 0; i < key_count; i++)
        ck_assert_msg(key_is_equal(&keys[i], &first, &settings), "%s", keys[i].name);
    ck_assert_str_eq(settings.grants[0].space, "x #");
    ck_assert_str_eq(settings.grants[0].groups.items[0], "a b");
    config_free(&first);
}
END_TEST

START_TEST(a_reload_keeps_what_needs_a_restart)
{
    assert_loads("[daemon]\nname = old\n[rdma]\ndevice = a, b", NULL);
    struct settings current = settings;
    settings = (struct settings){0};
    assert_loads("[daemon]\nname = new\nworkers = 1\nadvertise = b\n[limits]\nclients = 7", NULL);
    ck_assert(config_keep_restart_keys(&settings, &current, &error));
    config_free(&current);
    ck_assert_str_eq(settings.name, "old");
    ck_assert_ptr_null(settings.advertise);
    ck_assert_int_eq(settings.workers, 4);
    ck_assert_str_eq(settings.rdma.device.items[1], "b");
    ck_assert_int_eq(settings.limits.clients, 7);
}
END_TEST

START_TEST(memory_follows_the_tightest_cgroup)
{
    ck_assert(mkdir("job", 0700) == 0 && mkdir("job/step", 0700) == 0 &&
              mkdir("memory", 0700) == 0);
    write_text("membership", "0::/job/step\n");
    write_text("job/step/memory.max", "max\n");
    ck_assert_uint_eq(host_cgroup_memory("membership", "."), UINT64_MAX);
    write_text("memory.max", "9000\n");
    write_text("job/memory.max", "8000\n");
    ck_assert_uint_eq(host_cgroup_memory("membership", "."), 8000);

    /* Version 1 in a container, which sees its own group as the root. */
    write_text("membership", "5:cpu:/job\n4:memory:/docker/1\n");
    write_text("memory/memory.limit_in_bytes", "7000\n");
    ck_assert_uint_eq(host_cgroup_memory("membership", "."), 7000);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, enter_folder, leave_folder);
    tcase_add_loop_test(tests, every_spelling_reads_the_same, 0, ARRAY_SIZE(spellings));
    tcase_add_test(tests, a_choice_of_yes_or_no_is_spelled_as_a_flag_is);
    tcase_add_loop_test(tests, reads_utf16_in_either_order, 0, 2);
    tcase_add_test(tests, long_lines_and_titles_stay_whole);
    tcase_add_loop_test(tests, a_mistake_is_named_with_its_place, 0, ARRAY_SIZE(mistakes));
    tcase_add_test(tests, defaults);
    tcase_add_test(tests, sources_outrank_each_other);
    tcase_add_test(tests, names_may_hold_dots_and_spaces);
    tcase_add_test(tests, paths_start_from_the_file);
    tcase_add_test(tests, the_credential_stands_for_the_system_key);
    tcase_add_test(tests, what_is_printed_loads_the_same);
    tcase_add_test(tests, a_reload_keeps_what_needs_a_restart);
    tcase_add_test(tests, memory_follows_the_tightest_cgroup);
}

/* What a bug report needs to know of a host. It has no tensor's or client's name. */
#include "client/cli/bench/bench.h"

#include "client/cli/output.h"

#include <limits.h>
#include <sys/utsname.h>
#include <unistd.h>

/* Each driver has only some of these. */
static void add_adapter_facts(json_t *port)
{
    static const char *const files[][2] = {
        {"model", "hca_type"},
        {"board", "board_id"},
        {"firmware", "fw_ver"},
        {"numa_node", "device/numa_node"},
        {"pcie_speed", "device/current_link_speed"},
        {"pcie_width", "device/current_link_width"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
        char path[PATH_MAX], line[128];
        snprintf(path, sizeof(path), "/sys/class/infiniband/%s/%s", member_text(port, "device"),
                 files[i][1]);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        if (fgets(line, sizeof(line), file)) {
            line[strcspn(line, "\n")] = '\0';
            json_object_set_new(port, files[i][0], json_of_string(line));
        }
        fclose(file);
    }
}

static json_t *system_facts(void)
{
    struct utsname system = {0};
    uname(&system);
    return json_pack("{so so sI ss}", "kernel", json_of_string(system.release), "machine",
                     json_of_string(system.machine), "cpus",
                     (json_int_t)sysconf(_SC_NPROCESSORS_ONLN), "tensorctl", TENSORD_VERSION);
}

json_t *host_facts(struct session *session, struct error *error)
{
    json_t *facts = session_query(session, "doctor", NULL, NULL, error);
    json_t *status = facts ? session_query(session, "status", NULL, NULL, error) : NULL;
    if (!status) {
        json_decref(facts);
        return NULL;
    }
    static const char *const kept[] = {"name", "version", "ports", "counters"};
    for (size_t i = 0; i < ARRAY_SIZE(kept); i++)
        json_object_set(facts, kept[i], json_object_get(status, kept[i]));
    json_decref(status);
    json_object_set_new(facts, "system", system_facts());
    const json_t *ports = json_object_get(facts, "ports");
    for (size_t i = 0; i < json_array_size(ports); i++)
        add_adapter_facts(json_array_get(ports, i));
    return facts;
}

#include "daemon/doctor/gpu_checks.h"

#include "common/checks.h"
#include "common/json.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define NVIDIA "0x10de"
#define DISPLAY_CLASS "0x03"

struct gpu_check {
    struct job job;
    struct context *context;
    json_t *checks; /* NULL once it is cancelled */
    void (*done)(void *owner);
    void *owner;
    struct gpu_findings findings;
};

static bool file_starts_with(const char *folder, const char *name, const char *start)
{
    char path[PATH_MAX];
    char line[16];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    bool matches = file && fgets(line, sizeof(line), file) && !strncmp(line, start, strlen(start));
    if (file)
        fclose(file);
    return matches;
}

static void add_gpu(struct gpu_findings *findings, const struct pci_address *address)
{
    for (size_t i = 0; i < findings->count; i++)
        if (strcmp(findings->gpus[i].address.text, address->text) == 0)
            return;
    if (findings->count < GPUS_SHOWN)
        findings->gpus[findings->count++].address = *address;
}

static int by_address(const void *a, const void *b)
{
    return strcmp(((const struct found_gpu *)a)->address.text,
                  ((const struct found_gpu *)b)->address.text);
}

void gpus_find(struct gpu_findings *findings, const char *pci_folder)
{
    char pattern[PATH_MAX];
    glob_t devices = {0};
    snprintf(pattern, sizeof(pattern), "%s/*", pci_folder);
    glob(pattern, 0, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *folder = devices.gl_pathv[i];
        struct pci_address address;
        struct error ignored;
        if (file_starts_with(folder, "class", DISPLAY_CLASS) &&
            file_starts_with(folder, "vendor", NVIDIA) &&
            pci_address_parse(bytes_of_string(strrchr(folder, '/') + 1), &address, &ignored))
            add_gpu(findings, &address);
    }
    globfree(&devices);
    qsort(findings->gpus, findings->count, sizeof(*findings->gpus), by_address);
    for (struct found_gpu *gpu = findings->gpus; gpu < findings->gpus + findings->count; gpu++)
        gpu->nearest = gpu_rails_nearest(&findings->rails, pci_folder, &gpu->address);
}

struct rail_list {
    char text[RAILS_MAX * (sizeof(struct rail_name) + 2)];
};

static struct rail_list list_rails(const struct gpu_rails *rails, rail_set chosen)
{
    struct rail_list list = {""};
    for (char *end = list.text; chosen; chosen &= chosen - 1)
        end = stpcpy(stpcpy(end, end == list.text ? "" : ", "),
                     rail_name(&rails->items[first_rail(chosen)].rail).text);
    return list;
}

struct verdict {
    const char *path;
    struct error detail; /* only its message counts */
    const char *change;  /* or NULL */
    bool is_fault;       /* if gpu.direct is on */
};

static void judge_by_proofs(const struct gpu_findings *findings, const struct found_gpu *found,
                            const struct context *context, struct verdict *verdict)
{
    rail_set proven = 0;
    const char *failure = NULL;
    const struct gpu *gpu;
    LIST_FOREACH (gpu, &context->gpus, in_context) {
        if (strcmp(gpu->address.text, found->address.text) != 0)
            continue;
        failure = *gpu->failure ? gpu->failure : failure;
        for (size_t i = 0; i < findings->rails.count; i++)
            proven |= gpu_is_proven_on(gpu, &findings->rails.items[i].rail) ? RAIL_BIT(i) : 0;
    }
    verdict->path = proven ? "direct" : failure ? "staged" : "unproven";
    verdict->is_fault = failure != NULL;
    if (failure)
        verdict->change = "read the kernel's log, and switch PCI access control (ACS) and IOMMU "
                          "translation off between the two, or set gpu.direct = no";
    error_set(&verdict->detail, STATUS_OK, "%s%s%s%s",
              proven    ? "direct through "
              : failure ? "staged"
                        : "direct once it passes a proof, which no running client has asked for",
              list_rails(&findings->rails, proven).text, failure ? "; a proof failed: " : "",
              failure ?: "");
}

static void judge(const struct gpu_findings *findings, const struct found_gpu *gpu,
                  const struct context *context, struct verdict *verdict)
{
    const char *why;
    *verdict = (struct verdict){.path = "staged", .is_fault = true};
    if (!findings->rails.count) {
        why = "the daemon uses no RDMA port";
        verdict->change =
            "the direct path needs an active one, and daemon.transport = auto or rdma";
    } else if (!gpu->nearest.rails) {
        why = "only the CPU joins it to the adapters in use";
        verdict->change = "the direct path needs one behind the GPU's PCI switch, in rdma.device";
    } else if (!(gpu->nearest.rails & findings->able)) {
        why = "they cannot register a dma-buf";
        verdict->change = "the direct path needs a driver that can, such as mlx5 on Linux 5.12 or "
                          "later, and rdma-core 34 or later";
    } else if (context->settings->gpu.direct == GPU_DIRECT_NO) {
        why = "gpu.direct = no";
        verdict->change = gpu->nearest.is_guess ? "gpu.direct = yes may spare a copy through host "
                                                  "memory, with NVIDIA's open kernel module"
                                                : "gpu.direct = yes would spare a copy through "
                                                  "host memory, with NVIDIA's open kernel module";
    } else {
        judge_by_proofs(findings, gpu, context, verdict);
        return;
    }
    error_set(&verdict->detail, STATUS_OK, "staged, as %s", why);
}

void check_gpus(const struct gpu_findings *findings, const struct context *context, json_t *checks)
{
    for (const struct found_gpu *gpu = findings->gpus; gpu < findings->gpus + findings->count;
         gpu++) {
        struct verdict verdict;
        judge(findings, gpu, context, &verdict);
        bool fails = verdict.is_fault && context->settings->gpu.direct != GPU_DIRECT_NO;
        bool advises = verdict.change && !fails;
        const char *relation = gpu->nearest.is_guess ? ", at an unknown distance from "
                               : gpu->nearest.rails  ? ", nearest to "
                                                     : "";
        checks_add(checks, "gpu", fails ? verdict.change : NULL, "%s%s%s: %s%s%s",
                   gpu->address.text, relation,
                   list_rails(&findings->rails, gpu->nearest.rails).text, verdict.detail.message,
                   advises ? "; " : "", advises ? verdict.change : "");
        json_t *adapters = json_array();
        for (rail_set left = gpu->nearest.rails; left; left &= left - 1)
            json_array_append_new(
                adapters,
                json_of_string(rail_name(&findings->rails.items[first_rail(left)].rail).text));
        json_object_update_new(json_array_get(checks, json_array_size(checks) - 1),
                               json_pack("{ss so ss}", "gpu", gpu->address.text, "adapters",
                                         adapters, "path", verdict.path));
    }
}

/* An adapter that takes dma-bufs gets as far as refusing the descriptor. */
static bool takes_dma_bufs(const struct device *device)
{
    return !ibv_reg_dmabuf_mr(device->domain, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP &&
           errno != EPROTONOSUPPORT;
}

static void look(struct job *job)
{
    struct gpu_findings *findings = &CONTAINER_OF(job, struct gpu_check, job)->findings;
    gpus_find(findings, PCI_FOLDER);
    for (size_t i = 0; findings->count && i < findings->rails.count; i++)
        findings->able |= takes_dma_bufs(findings->rails.items[i].device) ? RAIL_BIT(i) : 0;
}

static void finish(struct job *job)
{
    struct gpu_check *check = CONTAINER_OF(job, struct gpu_check, job);
    if (check->checks) {
        check_gpus(&check->findings, check->context, check->checks);
        check->done(check->owner);
    }
    gpu_rails_release(&check->findings.rails);
    free(check);
}

struct gpu_check *gpu_check_start(struct rdma *rdma, json_t *checks, void (*done)(void *owner),
                                  void *owner)
{
    struct gpu_check *check = malloc(sizeof(*check));
    if (!check)
        return NULL;
    *check = (struct gpu_check){.job = {.run = look, .finish = finish},
                                .context = rdma_context(rdma),
                                .checks = checks,
                                .done = done,
                                .owner = owner};
    gpu_rails_take(&check->findings.rails, rdma);
    /* A container's sysfs may lack a GPU that clients use. */
    const struct gpu *gpu;
    LIST_FOREACH (gpu, &check->context->gpus, in_context)
        add_gpu(&check->findings, &gpu->address);
    workers_submit(check->context->workers, QUEUE_HOST, &check->job);
    return check;
}

void gpu_check_cancel(struct gpu_check *check)
{
    if (check)
        check->checks = NULL;
}

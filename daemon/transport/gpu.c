#include "daemon/transport/gpu.h"

#include "common/text.h"

#include <stdio.h>
#include <stdlib.h>

bool pci_address_parse(struct bytes text, struct pci_address *address, struct error *error)
{
    char given[sizeof(address->text)];
    char parts[4][9];
    int end = -1;
    utf8_copy(given, sizeof(given), text);
#define HEX "[0-9a-fA-F]"
    if (sscanf(given, "%8" HEX ":%2" HEX ":%2" HEX ".%1[0-7]%n", parts[0], parts[1], parts[2],
               parts[3], &end) != 4 ||
        (size_t)end != text.size)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a GPU is named by its PCI address, as in 0000:17:00.0");
    snprintf(address->text, sizeof(address->text), "%04x:%02x:%02x.%c",
             (uint32_t)strtoul(parts[0], NULL, 16), (uint8_t)strtoul(parts[1], NULL, 16),
             (uint8_t)strtoul(parts[2], NULL, 16), parts[3][0]);
    return true;
}

struct gpu *gpu_new(struct context *context, const struct pci_address *address)
{
    struct gpu *gpu = calloc(1, sizeof(*gpu));
    if (gpu) {
        gpu->address = *address;
        LIST_INSERT_HEAD(&context->gpus, gpu, in_context);
    }
    return gpu;
}

void gpu_free(struct gpu *gpu)
{
    LIST_REMOVE(gpu, in_context);
    free(gpu);
}

bool gpu_is_proven_on(const struct gpu *gpu, const struct rail *rail)
{
    struct rail_name name = rail_name(rail);
    for (size_t i = 0; i < gpu->proven_count; i++)
        if (strcmp(gpu->proven[i].text, name.text) == 0)
            return true;
    return false;
}

void gpu_note_failure(struct gpu *gpu, const char *why)
{
    utf8_copy(gpu->failure, sizeof(gpu->failure), bytes_of_string(why));
}

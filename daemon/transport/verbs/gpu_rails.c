#include "daemon/transport/verbs/gpu_rails.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

void gpu_rails_take(struct gpu_rails *rails, struct rdma *rdma)
{
    const struct survey *survey = rdma_survey(rdma);
    rails->count = survey->used_count;
    for (size_t i = 0; i < rails->count; i++) {
        struct gpu_rail *item = &rails->items[i];
        item->rail = survey->choices[survey->used[i]].rail;
        const struct adapter *adapter = survey_adapter(survey, item->rail.device);
        item->device = device_ref(adapter->device);
        memcpy(item->folder, adapter->folder, sizeof(item->folder));
    }
}

void gpu_rails_release(struct gpu_rails *rails)
{
    while (rails->count)
        device_unref(rails->items[--rails->count].device);
}

/* Sysfs nests a device in the folders of its bridges, as in
 * /sys/devices/pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:00.0. This gives the part from the host
 * bridge on. It is NULL also for a device with no other bridge, as virtual machines show them. */
static const char *find_pci_path(const char *folder, const char *name, char room[PATH_MAX])
{
    char link[PATH_MAX];
    snprintf(link, sizeof(link), "%s/%s", folder, name);
    const char *path = realpath(link, room) ? strstr(room, "/pci") : NULL;
    const char *first = path ? strchr(path + 1, '/') : NULL;
    return first && strchr(first + 1, '/') ? path + 1 : NULL;
}

/* The host bridge is the CPU's, and does not count. */
static int count_shared_bridges(const char *a, const char *b)
{
    int shared = 0;
    for (; *a && *a == *b; a++, b++)
        shared += *a == '/';
    return MAX(shared - 1, 0);
}

struct nearest_rails gpu_rails_nearest(const struct gpu_rails *rails, const char *pci_folder,
                                       const struct pci_address *gpu)
{
    char gpu_room[PATH_MAX];
    const char *gpu_path = find_pci_path(pci_folder, gpu->text, gpu_room);
    rail_set nearest = 0;
    rail_set unplaced = 0;
    int most = 1;
    for (size_t i = 0; i < rails->count; i++) {
        char room[PATH_MAX];
        const char *path = gpu_path ? find_pci_path(rails->items[i].folder, "device", room) : NULL;
        int shared = path ? count_shared_bridges(gpu_path, path) : 0;
        if (shared >= most)
            nearest = (shared == most ? nearest : 0) | RAIL_BIT(i);
        most = MAX(most, shared);
        unplaced |= path ? 0 : RAIL_BIT(i);
    }
    return (struct nearest_rails){nearest ?: unplaced, !nearest && unplaced};
}

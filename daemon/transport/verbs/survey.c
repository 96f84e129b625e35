#include "daemon/transport/verbs/survey.h"

#include "daemon/transport/verbs/library.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

struct adapter *survey_adapter(const struct survey *survey, const char *name)
{
    for (size_t i = 0; i < survey->adapter_count; i++)
        if (strcmp(survey->adapters[i].name, name) == 0)
            return &survey->adapters[i];
    return NULL;
}

static struct adapter *add_adapter(struct survey *survey, const char *name)
{
    struct adapter *adapters =
        reallocarray(survey->adapters, survey->adapter_count + 1, sizeof(*adapters));
    if (!adapters)
        return NULL;
    survey->adapters = adapters;
    struct adapter *adapter = &adapters[survey->adapter_count++];
    *adapter = (struct adapter){0};
    snprintf(adapter->name, sizeof(adapter->name), "%s", name);
    return adapter;
}

bool survey_prepare(struct survey *survey, const struct survey *last)
{
    for (size_t i = 0; i < last->adapter_count; i++) {
        const struct adapter *known = &last->adapters[i];
        if (!known->device)
            continue;
        struct adapter *adapter = add_adapter(survey, known->name);
        if (!adapter) {
            survey_release(survey);
            return false;
        }
        adapter->device = device_ref(known->device);
        adapter->works = known->works;
        adapter->fault = known->fault;
    }
    return true;
}

static void list_adapters(struct survey *survey, struct context *context)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    survey->list_errno = list ? 0 : errno;
    /* A shortage of descriptors or memory says nothing about devices that are open. */
    for (size_t i = 0; i < survey->adapter_count; i++)
        survey->adapters[i].is_listed = !list && survey->list_errno != ENOSYS;
    for (size_t i = 0; list && list[i]; i++) {
        struct adapter *adapter = survey_adapter(survey, list[i]->name);
        if (!adapter && !(adapter = add_adapter(survey, list[i]->name)))
            continue;
        adapter->is_listed = true;
        if (!adapter->device)
            adapter->device = device_open(context, list[i], &adapter->fault);
        if (adapter->device && !adapter->works)
            adapter->works = device_try_queues(adapter->device, &adapter->fault);
    }
    if (list)
        ibv_free_device_list(list);
}

static bool kernel_has_adapters(void)
{
    glob_t found;
    if (glob("/sys/class/infiniband/*", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    globfree(&found);
    return true;
}

static size_t port_count_of(const struct adapter *adapter)
{
    if (!adapter->is_listed)
        return 0;
    return adapter->device ? MAX(adapter->device->limits.phys_port_cnt, 1) : 1;
}

static void query_ports(struct adapter *adapter, struct port_facts *ports)
{
    size_t count = port_count_of(adapter);
    size_t gid_room = 1;
    for (size_t i = 0; i < count; i++) {
        ports[i].device = adapter->name;
        if (!adapter->device)
            return;
        ports[i].number = (uint8_t)(i + 1);
        if (ibv_query_port(adapter->device->verbs, ports[i].number, &ports[i].attributes) == 0)
            gid_room += (size_t)ports[i].attributes.gid_tbl_len;
    }
    adapter->gids = count ? calloc(gid_room, sizeof(*adapter->gids)) : NULL;
    ssize_t found =
        adapter->gids ? ibv_query_gid_table(adapter->device->verbs, adapter->gids, gid_room, 0) : 0;
    for (size_t i = 0; i < count; i++) {
        ports[i].gids = adapter->gids;
        ports[i].gid_count = (size_t)MAX(found, 0);
    }
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(((const struct adapter *)a)->name, ((const struct adapter *)b)->name);
}

void survey_take(struct survey *survey, struct context *context)
{
    list_adapters(survey, context);
    survey->kernel_has_adapters = survey->adapter_count || kernel_has_adapters();
    if (survey->adapter_count)
        qsort(survey->adapters, survey->adapter_count, sizeof(*survey->adapters), by_name);

    size_t count = 0;
    for (size_t i = 0; i < survey->adapter_count; i++)
        count += port_count_of(&survey->adapters[i]);
    survey->ports = calloc(count + 1, sizeof(*survey->ports));
    survey->choices = calloc(count + 1, sizeof(*survey->choices));
    if (!survey->ports || !survey->choices) {
        survey->list_errno = ENOMEM;
        return;
    }
    for (size_t i = 0; i < survey->adapter_count; i++) {
        query_ports(&survey->adapters[i], survey->ports + survey->port_count);
        survey->port_count += port_count_of(&survey->adapters[i]);
    }
}

void survey_choose(struct survey *survey, const struct rdma_settings *settings)
{
    for (size_t i = 0; i < survey->adapter_count; i++) {
        struct adapter *adapter = &survey->adapters[i];
        if (adapter->device && adapter->device->gone) {
            device_unref(adapter->device);
            adapter->device = NULL;
            adapter->works = error_set(&adapter->fault, STATUS_UNAVAILABLE,
                                       "the device was removed or has failed");
        }
    }
    for (size_t i = 0; i < survey->port_count; i++) {
        const struct adapter *adapter = survey_adapter(survey, survey->ports[i].device);
        survey->ports[i].fault = adapter->works ? NULL : &adapter->fault;
    }
    survey->used_count =
        rails_choose(survey->ports, survey->port_count, settings, survey->choices, survey->used);
}

void survey_release(struct survey *survey)
{
    for (size_t i = 0; i < survey->adapter_count; i++) {
        if (survey->adapters[i].device)
            device_unref(survey->adapters[i].device);
        free(survey->adapters[i].gids);
    }
    free(survey->adapters);
    free(survey->ports);
    free(survey->choices);
    *survey = (struct survey){0};
}

const char *survey_why_empty(const struct survey *survey)
{
    if (survey->list_errno == ELIBACC)
        return verbs_library_problem();
    if (survey->list_errno == ENOSYS)
        return "no RDMA device: the kernel has no RDMA support loaded";
    return survey->list_errno ? "the RDMA devices cannot be listed" : "no RDMA device";
}

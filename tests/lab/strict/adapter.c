/* Listing, opening and querying adapters. */
#include "tests/lab/strict/adapter.h"

#include "tests/lab/strict/completions.h"
#include "tests/lab/strict/fabric.h"
#include "tests/lab/strict/wire.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef ibv_query_port

#define LISTED_MAX 32
#define WIDTH_4X 2

struct listed_device {
    struct ibv_device shown;
    struct ibv_device *real;
    unsigned cable, copy;
};

struct device_list {
    struct ibv_device *shown[LISTED_MAX + 1];
    struct listed_device devices[LISTED_MAX];
    struct ibv_device **real;
    int count;
};

/* Never called: its address, in a slot that is no longer used, marks the layer's own devices. */
static struct ibv_context *shown_mark(struct ibv_device *device, int fd)
{
    (void)device, (void)fd;
    return NULL;
}

static void list_copies(struct device_list *list, struct ibv_device *real)
{
    const struct layer_settings *settings = layer_settings();
    /* A device that a test adds is on the second cable, and is shown as it is. */
    unsigned cable = strcmp(real->name, "rxe0") != 0;
    bool copied = !settings->one_to_one && (cable == 0 || strcmp(real->name, "rxe1") == 0);
    for (unsigned copy = 0; copy < (copied ? COPIES : 1) && list->count < LISTED_MAX; copy++) {
        struct listed_device *device = &list->devices[list->count];
        *device = (struct listed_device){*real, real, cable, copy};
        device->shown._ops._dummy1 = shown_mark;
        if (copied)
            snprintf(device->shown.name, sizeof(device->shown.name), "%s%u",
                     settings->profile->device_prefix, copy * CABLES + cable);
        list->shown[list->count++] = &device->shown;
    }
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **real = REAL(ibv_get_device_list)(num_devices);
    if (!real)
        return NULL;
    struct device_list *list = allocate(sizeof(*list));
    for (list->real = real; *real; real++)
        list_copies(list, *real);
    if (num_devices)
        *num_devices = list->count;
    return list->shown;
}

void ibv_free_device_list(struct ibv_device **list)
{
    struct device_list *whole = CONTAINER_OF(list, struct device_list, shown);
    REAL(ibv_free_device_list)(whole->real);
    free(whole);
}

static __be64 guid_of_copy(__be64 real, unsigned copy)
{
    return real ^ htobe64((uint64_t)copy << 32);
}

/* A context goes on naming Soft-RoCE's own device, which libibverbs needs there. */
static struct listed_device listed(struct ibv_device *device)
{
    if (device->_ops._dummy1 == shown_mark)
        return *CONTAINER_OF(device, struct listed_device, shown);
    return (struct listed_device){.real = device};
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return guid_of_copy(REAL(ibv_get_device_guid)(listed(device).real), listed(device).copy);
}

int ibv_get_device_index(struct ibv_device *device)
{
    return REAL(ibv_get_device_index)(listed(device).real) * COPIES + (int)listed(device).copy;
}

struct adapter *adapter_of(struct ibv_context *context)
{
    LOCKED;
    return record_of(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    const struct adapter *adapter = adapter_of(context);
    const struct profile *profile = adapter->profile;
    await_firmware();
    int failure = REAL(ibv_query_device)(context, device_attr);
    if (failure)
        return failure;
    device_attr->node_guid = guid_of_copy(device_attr->node_guid, adapter->copy);
    device_attr->sys_image_guid = device_attr->node_guid;
    device_attr->vendor_id = profile->vendor;
    device_attr->vendor_part_id = profile->part;
    device_attr->max_mr_size = profile->max_mr_size;
    device_attr->max_qp_wr = profile->max_qp_wr;
    device_attr->max_sge = device_attr->max_sge_rd = profile->max_sge;
    device_attr->max_cqe = profile->max_cqe;
    device_attr->max_qp_rd_atom = device_attr->max_qp_init_rd_atom = profile->max_rd_atomic;
    device_attr->max_pkeys = profile->pkey_table_length;
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes,
                      size_t size)
{
    const struct adapter *adapter = adapter_of(context);
    const struct profile *profile = adapter->profile;
    await_firmware();
    int failure = adapter->real_query_port(context, port, attributes, size);
    if (failure)
        return failure;
    attributes->active_speed = profile->speed;
    attributes->active_width = WIDTH_4X;
    attributes->max_msg_sz = MESSAGE_MAX;
    attributes->gid_tbl_len = profile->gid_table_length;
    attributes->pkey_tbl_len = profile->pkey_table_length;
    if (profile->infiniband) {
        attributes->link_layer = IBV_LINK_LAYER_INFINIBAND;
        attributes->flags &= ~IBV_QPF_GRH_REQUIRED;
        attributes->lid = fabric_lid(adapter);
        attributes->sm_lid = 1;
    }
    return 0;
}

/* For programs that are older than the call in the context's table. Their struct is shorter. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    struct ibv_port_attr attributes = {0};
    int failure = query_port(context, port_num, &attributes, sizeof(attributes));
    memcpy(port_attr, &attributes, offsetof(struct ibv_port_attr, port_cap_flags2));
    return failure;
}

/* Posting, polling and arming are inline functions that call through the context's tables. */
static void take_over_tables(struct adapter *adapter)
{
    struct ibv_context *context = adapter->context;
    adapter->real = context->ops;
    context->ops.post_send = wire_post_send;
    context->ops.post_recv = wire_post_recv;
    context->ops.poll_cq = completions_poll;
    context->ops.req_notify_cq = completions_arm;
    context->num_comp_vectors = adapter->profile->vectors;

    struct verbs_context *extended = verbs_get_ctx(context);
    adapter->real_query_port = extended->query_port;
    extended->query_port = query_port;
    /* These would pass the layer by. Callers get the plain query, or EOPNOTSUPP. */
    extended->query_device_ex = NULL;
    extended->create_cq_ex = NULL;
    extended->create_qp_ex = NULL;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    await_firmware();
    struct ibv_context *context = REAL(ibv_open_device)(listed(device).real);
    if (!context)
        return NULL;
    struct adapter *adapter = allocate(sizeof(*adapter));
    *adapter = (struct adapter){
        .context = context,
        .profile = layer_settings()->profile,
        .cable = listed(device).cable,
        .copy = listed(device).copy,
        .ballast_domain = REAL(ibv_alloc_pd)(context),
    };
    take_over_tables(adapter);
    LOCKED;
    record_add(adapter);
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    struct adapter *adapter = adapter_of(context);
    await_firmware();
    {
        LOCKED;
        if (adapter->children)
            finding(EBUSY, "a device is closed before %u of its objects", adapter->children);
        record_remove(adapter);
    }
    if (adapter->ballast_domain)
        REAL(ibv_dealloc_pd)(adapter->ballast_domain);
    free(adapter);
    return REAL(ibv_close_device)(context);
}

/* The sizes follow providers/mlx5/verbs.c and providers/bnxt_re/verbs.c of rdma-core 44, and the
 * limits hw/mlx5 and hw/bnxt_re of Linux 6.1. Where mlx5 asks its firmware, they are those of
 * published ibv_devinfo output. */
#include "tests/lab/strict/profile.h"

#include "common/util.h"

#include <string.h>
#include <sys/param.h>

#define MLX5_BLOCK 64
#define MLX5_SEGMENT 16
#define MLX5_INLINE_HEADER 4
/* Every entry of a reliable queue pair has room to bind a memory window. */
#define MLX5_ENTRY_OVERHEAD 192
/* Soft-RoCE carries no more inline, though a ConnectX does. */
#define RXE_INLINE_MAX 512

#define BNXT_ENTRY 128
#define BNXT_INLINE_MAX 96

size_t next_power_of_two(size_t value)
{
    size_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

/* max_qp_wr counts blocks here, and an entry takes four or more. */
static size_t size_mlx5_queues(const struct profile *profile, struct ibv_qp_cap *capacity)
{
    if (capacity->max_inline_data > RXE_INLINE_MAX)
        return 0;
    size_t data = MAX(capacity->max_send_sge * MLX5_SEGMENT,
                      roundup(MLX5_INLINE_HEADER + capacity->max_inline_data, MLX5_SEGMENT));
    size_t entry = roundup(MLX5_ENTRY_OVERHEAD + data, MLX5_BLOCK);
    size_t send_bytes = next_power_of_two(capacity->max_send_wr * entry);
    if (send_bytes / MLX5_BLOCK > (size_t)profile->max_qp_wr)
        return 0;
    capacity->max_send_wr = send_bytes / entry;
    capacity->max_inline_data =
        MIN(entry - MLX5_ENTRY_OVERHEAD - MLX5_INLINE_HEADER, RXE_INLINE_MAX);
    capacity->max_recv_wr = next_power_of_two(capacity->max_recv_wr);
    return send_bytes +
           capacity->max_recv_wr * next_power_of_two(MAX(capacity->max_recv_sge, 1) * MLX5_SEGMENT);
}

static size_t size_bnxt_queues(const struct profile *profile, struct ibv_qp_cap *capacity)
{
    (void)profile;
    if (capacity->max_inline_data > BNXT_INLINE_MAX)
        return 0;
    return BNXT_ENTRY * (next_power_of_two(capacity->max_send_wr + 1) +
                         next_power_of_two(capacity->max_recv_wr + 1));
}

#define CONNECTX_7                                                                              \
    .device_prefix = "mlx5_", .vendor = 0x02c9, .part = 4129, .speed = 128, .max_qp_wr = 32768, \
    .max_sge = 30, .max_cqe = 4194303, .max_rd_atomic = 16, .max_mr_size = UINT64_MAX,          \
    .vectors = 63, .size_queues = size_mlx5_queues, .completion_bytes = 64

static const struct profile profiles[] = {
    {
        .name = "connectx-ib",
        CONNECTX_7,
        .infiniband = true,
        .gid_table_length = 8,
        .pkey_table_length = 128,
    },
    {
        .name = "connectx-roce",
        CONNECTX_7,
        .gid_table_length = 255,
        .pkey_table_length = 1,
    },
    {
        .name = "broadcom",
        .device_prefix = "bnxt_re",
        .vendor = 0x14e4,
        .part = 0x1750,
        .speed = 32,
        .max_qp_wr = 65405, /* the most that the driver can report; firmware may allow fewer */
        .max_sge = 6,
        .max_cqe = 32767, /* only firmware knows, so this is Soft-RoCE's */
        .max_rd_atomic = 126,
        .max_mr_size = 512 * GIB,
        .gid_table_length = 256,
        .pkey_table_length = 1,
        .vectors = 8,
        .defers_arming = true,
        .size_queues = size_bnxt_queues,
        .completion_bytes = 32,
    },
};

const struct profile *profile_named(const char *name)
{
    for (size_t i = 0; i < ARRAY_SIZE(profiles); i++)
        if (strcmp(profiles[i].name, name) == 0)
            return &profiles[i];
    return NULL;
}

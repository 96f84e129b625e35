/* Seeded resharding between random layouts. Every element holds its own place in the whole tensor.
 * TENSORD_FLOW_ROUNDS makes runs longer. */
#include "tests/unit/client/hosts.h"

#include <stdlib.h>

enum {
    DIMS_MAX = 3,
    LENGTH_MAX = 7,
    ELEMENTS_MAX = LENGTH_MAX * LENGTH_MAX * LENGTH_MAX,
    TENSORS = 3,
    RANKS_MAX = 6,
    BOXES_MAX = 64,
    PARTS = 4,
    UNTOUCHED = 0xEEEE,
};

static const char *const names[TENSORS] = {"a", "b", "c"};

/* The positions that a box or a part has along each dimension. */
struct selection {
    size_t tensor;
    uint64_t counts[DIMS_MAX];
    uint64_t indexes[DIMS_MAX][LENGTH_MAX];
};

struct box {
    struct selection selection;
    uint64_t offset[DIMS_MAX];
    uint32_t rank;
    uint16_t data[ELEMENTS_MAX];
};

static uint64_t random_state;
static uint32_t dim_counts[TENSORS];
static uint64_t shapes[TENSORS][DIMS_MAX];
static uint32_t ranks;
static struct box boxes[TENSORS * BOXES_MAX];
static size_t box_count;

static uint64_t choose(uint64_t count)
{
    return next_random(&random_state) % count;
}

static size_t fill(const struct selection *selection, uint16_t *data)
{
    size_t tensor = selection->tensor;
    size_t count = 1;
    for (size_t i = 0; i < dim_counts[tensor]; i++)
        count *= selection->counts[i];
    for (size_t element = 0; element < count; element++) {
        size_t value = tensor * ELEMENTS_MAX;
        for (size_t i = dim_counts[tensor], rest = element, stride = 1; i--;) {
            value += selection->indexes[i][rest % selection->counts[i]] * stride;
            rest /= selection->counts[i];
            stride *= shapes[tensor][i];
        }
        data[element] = (uint16_t)value;
    }
    return count;
}

static void select_span(struct selection *selection, size_t dim, uint64_t start, uint64_t count)
{
    selection->counts[dim] = count;
    for (uint64_t i = 0; i < count; i++)
        selection->indexes[dim][i] = start + i;
}

static struct box *add_whole(size_t tensor)
{
    struct box *box = &boxes[box_count++];
    *box = (struct box){.selection.tensor = tensor, .rank = (uint32_t)choose(ranks)};
    for (size_t i = 0; i < dim_counts[tensor]; i++)
        select_span(&box->selection, i, 0, shapes[tensor][i]);
    return box;
}

/* Cuts boxes in two again and again, so that some are empty and few lie on a grid. Each further
 * layer is a replica, with cuts of its own. */
static void lay_out(size_t tensor)
{
    for (uint64_t layers = 1 + choose(3) / 2; layers--;) {
        struct box *first = add_whole(tensor);
        for (uint64_t cuts = dim_counts[tensor] ? choose(10) : 0; cuts--;) {
            struct box *old = first + choose((uint64_t)(boxes + box_count - first));
            struct box *new = &boxes[box_count++];
            size_t dim = choose(dim_counts[tensor]);
            uint64_t length = old->selection.counts[dim];
            uint64_t cut = choose(length + 1);
            *new = *old;
            new->rank = (uint32_t)choose(ranks);
            new->offset[dim] += cut;
            select_span(&old->selection, dim, old->offset[dim], cut);
            select_span(&new->selection, dim, new->offset[dim], length - cut);
        }
    }
}

static void publish_ranks(int64_t step)
{
    static struct tensord_item items[ARRAY_SIZE(boxes)];
    static struct tensord_shard shards[ARRAY_SIZE(boxes)];
    for (uint32_t rank = 0; rank < ranks; rank++) {
        size_t count = 0;
        for (struct box *box = boxes; box < boxes + box_count; box++) {
            size_t tensor = box->selection.tensor;
            if (box->rank != rank)
                continue;
            fill(&box->selection, box->data);
            shards[count] = (struct tensord_shard){shapes[tensor], box->offset};
            items[count++] =
                (struct tensord_item){names[tensor], TENSORD_UINT16, dim_counts[tensor],
                                      box->selection.counts, .data = box->data};
        }
        assert_ok(tensord_publish(hosts[choose(HOSTS)].client,
                                  TENSORD_OPTIONS(publish, .flags = TENSORD_GROUP, .name = "x",
                                                  .step = step, .items = items, .item_count = count,
                                                  .shards = shards, .shard_rank = rank,
                                                  .shard_ranks = ranks, .run = "r"),
                                  NULL, &failure));
    }
}

struct request {
    struct tensord_part parts[PARTS];
    struct selection selections[PARTS];
    struct tensord_slice slices[PARTS][DIMS_MAX];
    struct tensord_pick picks[PARTS * DIMS_MAX];
    size_t pick_count;
    struct tensord_range spaced[PARTS]; /* every second element */
    uint16_t rooms[PARTS][2 * ELEMENTS_MAX];
};

static void choose_positions(struct request *request, size_t position, size_t dim)
{
    struct selection *selection = &request->selections[position];
    uint64_t length = shapes[selection->tensor][dim];
    uint64_t start = choose(length + 1);
    uint64_t kind = choose(4);
    select_span(selection, dim, 0, length);
    if (kind == 0 && length) {
        selection->counts[dim] = choose(LENGTH_MAX);
        for (size_t i = 0; i < selection->counts[dim]; i++)
            selection->indexes[dim][i] = choose(length);
        request->picks[request->pick_count++] =
            (struct tensord_pick){position, dim, selection->indexes[dim], selection->counts[dim]};
    } else if (kind == 1) {
        select_span(selection, dim, start, choose(length - start + 1));
        request->slices[position][request->parts[position].slice_count++] =
            (struct tensord_slice){dim, start, start + selection->counts[dim]};
    }
}

static void choose_part(struct request *request, size_t position)
{
    struct tensord_part *part = &request->parts[position];
    size_t tensor = request->selections[position].tensor = choose(TENSORS);
    *part = (struct tensord_part){.name = names[tensor], .slices = request->slices[position]};
    for (size_t dim = 0; dim < dim_counts[tensor]; dim++)
        choose_positions(request, position, dim);
    uint16_t *room = request->rooms[position];
    size_t count = fill(&request->selections[position], room);
    for (size_t i = 0; i < ARRAY_SIZE(request->rooms[0]); i++)
        room[i] = UNTOUCHED;
    uint64_t kind = count ? choose(3) : 0;
    request->spaced[position] = (struct tensord_range){room, 0, 2, count, 4, NULL};
    part->data = kind == 1 ? room : NULL;
    part->bytes = 2 * count;
    part->ranges = kind == 2 ? &request->spaced[position] : NULL;
    part->range_count = kind == 2;
}

/* Returns the part's size. */
static uint64_t check_part(const struct request *request, const tensord_op *op, size_t position,
                           int64_t step)
{
    uint16_t expected[ELEMENTS_MAX];
    const struct tensord_tensor *part = tensord_op_part(op, position);
    const struct selection *selection = &request->selections[position];
    size_t count = fill(selection, expected);
    bool is_spaced = request->parts[position].ranges;
    const uint16_t *data = is_spaced ? request->rooms[position] : part->data;
    ck_assert_uint_eq(part->bytes, 2 * count);
    ck_assert_int_eq(memcmp(part->dims, selection->counts, part->rank * sizeof(uint64_t)), 0);
    for (size_t i = 0; i < count; i++)
        if (data[i << is_spaced] != expected[i] || (is_spaced && data[2 * i + 1] != UNTOUCHED))
            ck_abort_msg("step %lld: element %zu of part %zu is wrong", (long long)step, i,
                         position);
    return part->bytes;
}

START_TEST(any_layout_is_read_in_any_other)
{
    static struct request request;
    const char *rounds = getenv("TENSORD_FLOW_ROUNDS");
    random_state = _i + 1;
    for (int64_t step = 0; step < 10 * (rounds ? strtol(rounds, NULL, 10) : 15); step++) {
        ranks = 1 + (uint32_t)choose(RANKS_MAX);
        box_count = request.pick_count = 0;
        for (size_t tensor = 0; tensor < TENSORS; tensor++) {
            dim_counts[tensor] = (uint32_t)(choose(12) ? 1 + choose(DIMS_MAX) : 0);
            for (size_t i = 0; i < DIMS_MAX; i++)
                shapes[tensor][i] = choose(30) ? 1 + choose(LENGTH_MAX) : 0;
            lay_out(tensor);
        }
        publish_ranks(step);
        for (size_t i = 0; i < PARTS; i++)
            choose_part(&request, i);
        size_t first = choose(HOSTS);
        const char *order[] = {peers[first], peers[(first + 2) % HOSTS],
                               peers[(first + 1) % HOSTS]};
        tensord_op *op;
        assert_ok(tensord_gather(reader,
                                 TENSORD_OPTIONS(gather, .name = "x", .step = step, .hosts = order,
                                                 .host_count = HOSTS, .parts = request.parts,
                                                 .part_count = PARTS, .picks = request.picks,
                                                 .pick_count = request.pick_count),
                                 &op, &failure));
        uint64_t wanted = 0;
        for (size_t i = 0; i < PARTS; i++)
            wanted += check_part(&request, op, i, step);
        ck_assert_uint_le(tensord_op_result(op)->received, wanted);
        tensord_op_free(op);
    }
    /* Each gather has counted as the reader of every rank, needed or not. */
    for (size_t i = 0; i < HOSTS; i++)
        wait_until_empty(hosts[i].client);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    use_hosts(tests);
    tcase_set_timeout(tests, getenv("TENSORD_FLOW_ROUNDS") ? 3600 : 120);
    tcase_add_loop_test(tests, any_layout_is_read_in_any_other, 0, 2);
}

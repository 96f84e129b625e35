#include "client/cli/gather.h"

#include "client/cli/output.h"
#include "client/cli/slicing.h"

#include <stdlib.h>

#define EVERY_KEY ""

const struct flag key_flag = {"key", "KEY", "only this tensor of a group; may be repeated", 0};
const struct flag slice_flag = {"slice", "SLICE", "only this part, as 0:2,: or KEY=0:2,:", 0};
const struct flag dim_flag = {"dim", "DIM", "shards join along this, as 0 or KEY=0", 0};

static json_t *parse_slice(const char *text, struct error *error)
{
    struct slicing slicing;
    if (slicing_parse(text, &slicing, error))
        return json_string(text);
    error_prefix(error, "--slice");
    return NULL;
}

static json_t *parse_dim(const char *text, struct error *error)
{
    int64_t dim;
    return parse_integer(text, "--dim", -TENSOR_DIMS_MAX, TENSOR_DIMS_MAX - 1, &dim, error)
               ? json_integer(dim)
               : NULL;
}

/* Collects each [KEY=]VALUE of a flag. A key may itself contain `=`, and a value cannot. */
static bool parse_by_key(const struct invocation *call, const struct flag *flag,
                         json_t *(*parse)(const char *text, struct error *error), json_t *chosen,
                         json_t *values, struct error *error)
{
    size_t position = 0;
    for (const char *text; (text = flag_next_value(call, flag, &position));) {
        const char *equals = strrchr(text, '=');
        size_t size = equals ? (size_t)(equals - text) : 0;
        if (size > 0 && json_object_size(chosen) > 0 && !json_object_getn(chosen, text, size))
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "--%s names \"%.*s\", which no --key chooses", flag->name,
                             (int)MIN(size, 200), text);
        error_no_memory(error); /* unless `parse` finds a fault */
        if (json_object_setn_new_nocheck(values, text, size,
                                         parse(equals ? equals + 1 : text, error)) != 0)
            return false;
    }
    return true;
}

static bool parse_keys(const struct invocation *call, json_t *keys, struct error *error)
{
    size_t position = 0;
    for (const char *key; (key = flag_next_value(call, &key_flag, &position));) {
        if (!*key)
            return error_set(error, STATUS_INVALID_ARGUMENT, "--key is empty");
        if (json_object_set_nocheck(keys, key, json_null()) != 0)
            return error_no_memory(error);
    }
    return true;
}

bool gather_parse(struct gather_request *request, struct session *session,
                  const struct word_list *sources, struct tensord_receive_options *common,
                  struct error *error)
{
    *request = (struct gather_request){calloc(sources->count, sizeof(*request->sources)),
                                       sources->count, json_object(), json_object(), json_object()};
    if (!request->sources || !request->keys || !request->slices || !request->dims)
        return error_no_memory(error);
    for (size_t i = 0; i < sources->count; i++) {
        if (!session_parse_source(session, sources->words[i], common, error))
            return false;
        request->sources[i] =
            (struct tensord_source){.peer = common->peer, .reference = common->reference};
    }
    const struct invocation *call = session->call;
    return parse_keys(call, request->keys, error) &&
           parse_by_key(call, &slice_flag, parse_slice, request->keys, request->slices, error) &&
           parse_by_key(call, &dim_flag, parse_dim, request->keys, request->dims, error);
}

void gather_release(struct gather_request *request)
{
    free(request->sources);
    json_decref(request->keys);
    json_decref(request->slices);
    json_decref(request->dims);
}

static bool gather(struct session *session, const struct tensord_gather_options *options,
                   struct error *error)
{
    tensord_error *failure;
    tensord_op_free(session->op);
    return tensord_gather(session->client, options, &session->op, &failure) == TENSORD_OK
               ? session_await(session, error)
               : adopt_failure(failure, error);
}

static const char *name_of(const struct tensord_tensor *tensor)
{
    return tensor->name ? tensor->name : "";
}

/* A mistyped key must not leave a tensor whole in silence. */
static bool check_keys_exist(json_t *by_key, const tensord_op *opened, struct error *error)
{
    json_t *unknown = json_copy(by_key);
    if (!unknown)
        return error_no_memory(error);
    json_object_del(unknown, EVERY_KEY);
    for (size_t i = 0; tensord_op_part(opened, i); i++)
        json_object_del(unknown, name_of(tensord_op_part(opened, i)));
    bool are_known = json_object_size(unknown) == 0 ||
                     error_set(error, STATUS_NOT_FOUND, "there is no key \"%.200s\"",
                               json_object_iter_key(json_object_iter(unknown)));
    json_decref(unknown);
    return are_known;
}

/* `slices` has room for any rank. */
static bool plan_part(const struct gather_request *request, const struct tensord_tensor *tensor,
                      struct tensord_part *part, struct tensord_slice *slices, struct error *error)
{
    *part = (struct tensord_part){.name = tensor->name};
    const json_t *text = json_object_get(request->slices, name_of(tensor));
    if (!text && !(text = json_object_get(request->slices, EVERY_KEY)))
        return true;
    struct slicing slicing;
    if (!slicing_parse(json_string_value(text), &slicing, error) ||
        !slicing_resolve(&slicing, tensor, slices, error))
        return *name_of(tensor) ? error_prefix(error, "--slice of \"%.200s\"", tensor->name)
                                : error_prefix(error, "--slice");
    part->slices = slices;
    part->slice_count = slicing.count;
    return true;
}

/* `options->opened` has told the shapes, so the slices can now be given in numbers. */
static bool read_opened(const struct gather_request *request, struct session *session,
                        struct tensord_gather_options *options, struct error *error)
{
    const tensord_op *opened = options->opened;
    if (tensord_op_result(opened)->dead)
        return gather(session, options, error);
    if (!check_keys_exist(request->slices, opened, error))
        return false;

    size_t count = 0;
    size_t dimensions = 0;
    for (; tensord_op_part(opened, count); count++)
        dimensions += tensord_op_part(opened, count)->rank;
    struct tensord_part *parts = calloc(count + 1, sizeof(*parts));
    struct tensord_slice *slices = calloc(dimensions + 1, sizeof(*slices));
    bool is_fine = (parts && slices) || error_no_memory(error);
    for (size_t i = 0, used = 0; is_fine && i < count; used += parts[i++].slice_count)
        is_fine = plan_part(request, tensord_op_part(opened, i), &parts[i], slices + used, error);
    options->parts = parts;
    options->part_count = count;
    is_fine = is_fine && gather(session, options, error);
    free(slices);
    free(parts);
    return is_fine;
}

static bool open_and_read(const struct gather_request *request, struct session *session,
                          struct tensord_gather_options opening, struct error *error)
{
    struct tensord_gather_options *options = &opening;
    int64_t started = monotonic_now();
    struct tensord_gather_options *reading =
        TENSORD_OPTIONS(gather, .flags = options->flags & ~(uint64_t)TENSORD_NEWEST,
                        .site = options->site, .mode = options->mode);
    options->mode = TENSORD_OPEN;
    options->flags &= ~(uint64_t)TENSORD_CONFIRM_LATER;
    if (!gather(session, options, error))
        return false;

    if (options->timeout_ns)
        reading->timeout_ns = MAX(options->timeout_ns - (monotonic_now() - started), 1);
    reading->opened = session->op;
    session->op = NULL;
    bool is_read = read_opened(request, session, reading, error);
    tensord_op_free(reading->opened);
    return is_read;
}

static bool read_request(const struct gather_request *request, struct session *session,
                         const struct tensord_gather_options *options, struct error *error)
{
    if (!(json_object_size(request->slices) ? open_and_read(request, session, *options, error)
                                            : gather(session, options, error)))
        return false;
    const char *warning = tensord_op_result(session->op)->warning;
    if (warning)
        print_line(stderr, "tensorctl: warning: %s", warning);
    return true;
}

bool is_in_shards(const struct error *error)
{
    return error->status == STATUS_FAILED_PRECONDITION &&
           strstr(error->message, TENSOR_IS_IN_SHARDS);
}

static bool read_from_hosts(const struct gather_request *request, struct session *session,
                            struct tensord_gather_options options, struct error *error)
{
    const char **hosts = calloc(request->source_count, sizeof(*hosts));
    if (!hosts)
        return error_no_memory(error);
    for (size_t i = 0; i < request->source_count; i++)
        hosts[i] = request->sources[i].peer;
    options.hosts = hosts;
    options.host_count = request->source_count;
    options.sources = NULL;
    options.joins = NULL;
    bool is_read = read_request(request, session, &options, error);
    free(hosts);
    return is_read;
}

bool gather_stat_shards(struct session *session, const struct tensord_receive_options *common,
                        struct error *error)
{
    return gather(session,
                  TENSORD_OPTIONS(gather, .flags = common->flags | TENSORD_ASYNC,
                                  .site = session->site, .name = common->name, .step = common->step,
                                  .mode = TENSORD_STAT, .timeout_ns = common->timeout_ns,
                                  .hosts = &common->peer, .host_count = 1),
                  error);
}

bool gather_receive(const struct gather_request *request, struct session *session,
                    const struct tensord_receive_options *common, struct error *error)
{
    struct tensord_part *parts = calloc(json_object_size(request->keys) + 1, sizeof(*parts));
    struct tensord_join *joins = calloc(json_object_size(request->dims) + 1, sizeof(*joins));
    struct tensord_gather_options *options = TENSORD_OPTIONS(
        gather, .flags = common->flags | TENSORD_ASYNC, .site = session->site, .name = common->name,
        .step = common->step, .sources = request->sources, .source_count = request->source_count,
        .joins = joins, .mode = common->mode, .timeout_ns = common->timeout_ns,
        .parts = json_object_size(request->keys) ? parts : NULL);
    bool is_read = (parts && joins) || error_no_memory(error);
    if (is_read) {
        const char *key;
        json_t *value;
        json_object_foreach (request->keys, key, value)
            parts[options->part_count++].name = key;
        json_object_foreach (request->dims, key, value)
            joins[options->join_count++] =
                (struct tensord_join){*key ? key : NULL, json_integer_value(value)};
        is_read = read_request(request, session, options, error) ||
                  (is_in_shards(error) && read_from_hosts(request, session, *options, error));
    }
    free(joins);
    free(parts);
    return is_read;
}

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/dtype.h"
#include "common/wire.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

/* JSON's integers stop at INT64_MAX here, so a larger one is a string of its digits. */
static void set_number(json_t *fields, const char *key, uint64_t value)
{
    json_object_set_new(fields, key,
                        value <= INT64_MAX ? json_integer((json_int_t)value)
                                           : json_sprintf("%" PRIu64, value));
}

static void set_text(json_t *fields, const char *key, struct bytes text)
{
    json_object_set_new(fields, key, json_of_bytes(text));
}

/* What tensord adds appears only where it is used, so TensorFlow's messages show none of it. */
static void add_number(json_t *fields, const char *key, uint64_t value)
{
    if (value)
        set_number(fields, key, value);
}

static void add_text(json_t *fields, const char *key, struct bytes text)
{
    if (text.size)
        set_text(fields, key, text);
}

static void add_switch(json_t *fields, const char *key, bool is_on)
{
    if (is_on)
        json_object_set_new(fields, key, json_true());
}

static void describe_meta(json_t *fields, const struct tensor_meta *meta)
{
    set_number(fields, "data_type", meta ? meta->dtype : DTYPE_NONE);
    json_object_set_new(fields, "shape", meta ? json_of_shape(meta) : json_array());
    if (meta) {
        json_object_set_new(fields, "is_dead", json_boolean(meta->dead));
        set_number(fields, "tensor_bytes", meta->bytes);
    }
}

static void describe_request(json_t *fields, const struct wire_message *message)
{
    static const char *const modes[MODE_COUNT] = {"",      "peek", "stat",  "decline",
                                                  "renew", "map",  "watch", "list"};
    set_text(fields, "name", message->key.name);
    json_object_set_new(fields, "step_id", json_integer(message->key.step));
    set_number(fields, "remote_addr", message->target.remote_addr);
    set_number(fields, "rkey", message->target.rkey);
    describe_meta(fields, message->meta);

    add_text(fields, "namespace", message->key.space);
    add_text(fields, "user", message->user);
    add_text(fields, "groups", message->groups);
    add_text(fields, "mode", bytes_of_string(modes[message->options.mode]));
    add_switch(fields, "newest", message->options.newest);
    add_switch(fields, "no_wait", message->options.no_wait);
    add_switch(fields, "wants_checksum", message->options.checksum);
    add_switch(fields, "expects_details", message->expects_details);
    add_number(fields, "publication", message->options.publication);
    add_number(fields, "ttl_ns", (uint64_t)message->options.ttl);
    add_number(fields, "capacity", message->capacity);
    add_number(fields, "scatter_bytes", message->target.scatter.size);
    if (message->selection) {
        set_number(fields, "selected_bytes", message->selection->bytes);
        set_number(fields, "selected_pieces", message->selection->pieces);
    }
}

static void describe_update(json_t *fields, const struct wire_message *message)
{
    describe_meta(fields, message->meta);
    if (message->key.step)
        json_object_set_new(fields, "step_id", json_integer(message->key.step));
    if (message->has_checksum)
        json_object_set_new(fields, "checksum", json_sprintf("%016" PRIx64, message->checksum));
    add_switch(fields, "content_follows", message->content_follows);
    add_number(fields, "publication", message->publication);
    add_text(fields, "user_data", message->user_data);
}

static void describe_status(json_t *fields, const struct wire_message *message)
{
    json_object_set_new(fields, "error_code", json_integer(message->code));
    set_text(fields, "error_message", message->text);
    set_text(fields, "error_details", message->stack);
}

static json_t *describe(const struct wire_message *message)
{
    enum wire_type type = message->type;
    json_t *fields = json_pack("{ss}", "type", wire_type_name(type));
    if (type <= WIRE_ERROR_STATUS)
        set_number(fields, "request_index", message->request_index);

    if (type == WIRE_TENSOR_REQUEST || type == WIRE_TENSOR_RE_REQUEST)
        describe_request(fields, message);
    else if (type == WIRE_META_DATA_UPDATE)
        describe_update(fields, message);
    else if (type == WIRE_ERROR_STATUS || type == WIRE_SETTLE || type == WIRE_SETTLED)
        describe_status(fields, message);

    if (type == WIRE_SETTLE_ACK || type == WIRE_PING || type == WIRE_PONG)
        set_number(fields, "number", message->number);
    else
        add_number(fields, "receive_id", message->number);
    add_switch(fields, "wants_answer", message->wants_answer);
    add_number(fields, "posted", message->posted);
    return fields;
}

static void print_field(const char *key, const json_t *value)
{
    printf("%-16s ", key);
    if (json_is_string(value))
        text_print_escaped(stdout, (struct bytes){(const uint8_t *)json_string_value(value),
                                                  json_string_length(value)});
    else
        json_print(stdout, value, JSON_ENCODE_ANY);

    json_int_t number = json_integer_value(value);
    if (strcmp(key, "data_type") == 0)
        printf(" (%s)", number ? dtype_by_id((uint32_t)number)->name : "a cache miss");
    else if (strcmp(key, "error_code") == 0)
        printf(" (%s)", status_name(number ? status_of_failure(number) : STATUS_OK));
    putchar('\n');
}

static bool show(json_t *fields, bool as_json, struct error *error)
{
    if (as_json || !fields)
        return print_json(fields, error);
    const char *key;
    json_t *value;
    json_object_foreach (fields, key, value)
        print_field(key, value);
    json_decref(fields);
    return true;
}

static bool decode(struct bytes input, bool as_json, struct error *error)
{
    struct wire_message message;
    struct wire_storage storage;
    bool is_shown =
        wire_decode(input, &message, &storage, error) && show(describe(&message), as_json, error);
    wire_storage_release(&storage);
    return is_shown;
}

/* `into` has room for one byte more than a message may have. */
static bool read_message(const char *path, uint8_t *into, size_t *size, struct error *error)
{
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!stream)
        return error_set_errno(error, errno, "cannot open it");
    *size = fread(into, 1, WIRE_FRAME_MAX + 1, stream);
    bool is_read = !ferror(stream) || error_set_errno(error, errno, "cannot read it");
    if (stream != stdin)
        fclose(stream);
    return is_read &&
           (*size <= WIRE_FRAME_MAX ||
            error_set(error, STATUS_INVALID_ARGUMENT, "it is larger than the limit of %zu bytes",
                      (size_t)WIRE_FRAME_MAX));
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    size_t size = 0;
    uint8_t *input = malloc(WIRE_FRAME_MAX + 1);
    bool is_shown =
        input ? read_message(call->arguments[0], input, &size, error) &&
                    decode((struct bytes){input, size}, flag_is_set(call, &json_flag), error)
              : error_no_memory(error);
    free(input);
    return exit_code_of(is_shown || error_prefix(error, "%s", call->arguments[0]));
}

const struct command decode_command = {
    .name = "decode",
    .arguments = "FILE",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Print one message of the protocol between daemons",
    .details = "It needs no daemon. `-` is standard input.\n",
    .flags = FLAGS(&json_flag),
    .run = run,
};

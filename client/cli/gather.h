/* get for chosen keys, for slices, and for shards on several hosts. */
#pragma once

#include "client/cli/session.h"

extern const struct flag key_flag, slice_flag, dim_flag;

/* Start with zeros, and release it whatever the result. */
struct gather_request {
    struct tensord_source *sources;
    size_t source_count;
    json_t *keys;   /* a set; empty for all tensors */
    json_t *slices; /* by key, where "" stands for every other: the text of --slice */
    json_t *dims;   /* the same, with numbers */
};

/* Reads the flags, and `sources`, which must outlive the request. The key and the flags go into
 * `common`. */
bool gather_parse(struct gather_request *request, struct session *session,
                  const struct word_list *sources, struct tensord_receive_options *common,
                  struct error *error);

/* Receives into `session->op`. */
bool gather_receive(const struct gather_request *request, struct session *session,
                    const struct tensord_receive_options *common, struct error *error);

void gather_release(struct gather_request *request);

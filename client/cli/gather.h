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

/* Whether a read has failed only because ranks have published the name in shards. */
bool is_in_shards(const struct error *error);

/* For stat: opens whichever ranks the peer has, into `session->op`. */
bool gather_stat_shards(struct session *session, const struct tensord_receive_options *common,
                        struct error *error);

/* Receives into `session->op`. If the name turns out to be in shards, the sources are its hosts. */
bool gather_receive(const struct gather_request *request, struct session *session,
                    const struct tensord_receive_options *common, struct error *error);

void gather_release(struct gather_request *request);

/* libtensord-files: publish a file, and store what was received, as tensorctl does.
 *
 * It knows .npy, .npz, .safetensors, folders of .safetensors shards with an index, and raw bytes,
 * and moves any other file or folder verbatim. It uses only the public calls of libtensord, and the
 * rules at the top of tensord.h hold here too. The guide is files.md. Build with `pkg-config
 * --cflags --libs tensord-files`. */
#ifndef TENSORD_FILES_H
#define TENSORD_FILES_H

#include "tensord.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tensord_format {
    TENSORD_FORMAT_AUTO, /* by the path's ending, or else by what is stored */
    TENSORD_FORMAT_NPY,
    TENSORD_FORMAT_SAFETENSORS,
    TENSORD_FORMAT_SHARDS,
    TENSORD_FORMAT_RAW,
    TENSORD_FORMAT_FILES, /* to read: any file or folder, verbatim */
} tensord_format;

/* TENSORD_OPTIONS(file, .path = "model.safetensors"). */
struct tensord_file_options {
    size_t size;
    const char *path;      /* "-" is standard input or output */
    tensord_format format; /* a file that is read tells its own, unless this is FILES */

    /* May be NULL. Told how many bytes of the file are done, first with 0, and then at least every
     * 8 MiB. `total` is 0 if it is unknown. */
    void (*on_progress)(void *context, uint64_t done, uint64_t total);

    /* May be NULL. Asked as often, after a signal, and every 100 ms while a stream waits. True
     * fails the call as CANCELLED. Both run on the calling thread. */
    bool (*should_stop)(void *context);
    void *context;

    /* May be NULL. Told what was left out, or may surprise. The text may quote file names. */
    void (*on_warning)(void *context, const char *text);
};

/* ---- Publishing ---- */

/* Reads a file into shared memory, and publishes it from there with no further copy. The file
 * supplies the data, items and metadata of `options`. If `options` has a dtype, the file is raw
 * elements: of that shape, or with `dims` NULL of one row. */
#define tensord_publish_file(...) tensord_publish_file_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_publish_file_at(const char *file, int line, const char *function,
                                       tensord_client *client,
                                       const struct tensord_publish_options *options,
                                       const struct tensord_file_options *input, tensord_op **op,
                                       tensord_error **error);

/* Publishes a .safetensors file, shards, or files verbatim as a stream, and waits until all has
 * been read. If the file turns out to be damaged, the readers get that error too. */
#define tensord_publish_file_stream(...) tensord_publish_file_stream_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_publish_file_stream_at(const char *file, int line, const char *function,
                                              tensord_client *client,
                                              const struct tensord_stream_options *options,
                                              const struct tensord_file_options *input,
                                              tensord_error **error);

/* ---- Storing ---- */

/* A file or folder that appears whole or not at all. It takes one result, from one thread. Ignore
 * SIGPIPE and SIGXFSZ to have a closed pipe or a size limit as an error. */
typedef struct tensord_output tensord_output;

/* Call it before receiving, so that a file that cannot be written costs no transfer. */
tensord_status tensord_output_open(const struct tensord_file_options *options,
                                   tensord_output **output, tensord_error **error);

/* Writes what a receive, gather or broadcast has read: a whole tensor, a whole group, or parts. On
 * success the file is synced and in place, so a receive with TENSORD_CONFIRM_LATER can be
 * confirmed. `name` is what a tensor that is in no group is called in a .safetensors file. Files
 * that were sent verbatim are written so, whatever the format. */
tensord_status tensord_output_store(tensord_output *output, tensord_op *op, const char *name,
                                    tensord_error **error);

/* Whether a receive has found only the announcement of files that are being streamed under its key.
 * tensord_receive_file_stream then gets them. */
bool tensord_is_file_stream(tensord_op *op);

/* Receives a stream of files, or of tensors into a .safetensors file or shards. Tensors wait in an
 * unnamed file beside the output, or for a pipe in $TMPDIR or /var/tmp, until the last has come and
 * the header can be written. So on_progress counts from 0 twice. */
#define tensord_receive_file_stream(...) tensord_receive_file_stream_at(TENSORD_HERE, __VA_ARGS__)
tensord_status tensord_receive_file_stream_at(const char *file, int line, const char *function,
                                              tensord_client *client,
                                              const struct tensord_stream_options *options,
                                              tensord_output *output, tensord_error **error);

/* Removes what is unfinished, for the handler of a signal that ends the program. The handler must
 * run on the output's thread, and may pass the variable that tensord_output_open sets, whether or
 * not that has returned. Accepts NULL. */
void tensord_output_abandon(tensord_output *output);

/* Removes what is unfinished, and frees the output. Accepts NULL. */
void tensord_output_free(tensord_output *output);

/* ---- Traces ---- */

/* A recording of this user's transfers, by all of its processes. */
typedef struct tensord_trace tensord_trace;

struct tensord_trace_options {
    size_t size;
    const char *const *peers; /* the hosts to record besides this one */
    size_t peer_count;
    int64_t duration_ns; /* the longest that it records; default an hour */
    int64_t timeout_ns;  /* for each answer of a daemon; default 10 s */
};

/* Fails now if the file cannot be written, or this host's daemon cannot record. A peer that cannot
 * is left out, with a warning. `client` and the file's `context` must outlive the trace. */
tensord_status tensord_trace_start(tensord_client *client,
                                   const struct tensord_trace_options *options,
                                   const struct tensord_file_options *file, tensord_trace **trace,
                                   tensord_error **error);

/* Stops it, and writes the timeline in the Trace Event format, which Perfetto opens. */
tensord_status tensord_trace_finish(tensord_trace *trace, tensord_error **error);

/* Accepts NULL. */
void tensord_trace_free(tensord_trace *trace);

#ifdef __cplusplus
}
#endif

#endif

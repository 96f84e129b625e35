/* Reading a file or folder to send it verbatim. Links are followed, so that a model in a cache of
 * links comes whole, and the reader never has a link to make. */
#pragma once

#include "client/files/listing.h"
#include "client/files/source.h"

/* Start with zeros, and close it whatever the result. */
struct pack {
    const char *root;
    struct meter *meter;
    struct listing listing;
    struct source source; /* the file that is being read */
    char *metadata;
};

/* Lists everything, and reads no file yet. `root` must outlive the pack. */
bool pack_open(struct pack *pack, const char *root, bool is_streamed, struct meter *meter,
               struct error *error);

/* Reads the next `size` bytes of an entry. Each is read to its end before the next. */
bool pack_read(struct pack *pack, const struct listed *entry, void *into, uint64_t size,
               struct error *error);

void pack_close(struct pack *pack);

#include "client/files/pack.h"

#include <errno.h>
#include <fts.h>
#include <stdlib.h>
#include <sys/stat.h>

static int by_name(const FTSENT **left, const FTSENT **right)
{
    return strcmp((*left)->fts_name, (*right)->fts_name);
}

static bool add_found(struct pack *pack, const FTSENT *found, struct error *error)
{
    bool is_root = found->fts_level == FTS_ROOTLEVEL;
    const char *path = is_root ? basename(pack->root) : found->fts_path + strlen(pack->root);
    path += strspn(path, "/");
    switch (found->fts_info) {
    case FTS_DP:
        return true;
    case FTS_D:
        pack->listing.is_folder = true;
        return is_root ||
               listing_add(&pack->listing, path, (struct listed){.is_folder = true}, error);
    case FTS_F:
        return listing_add(&pack->listing, path,
                           (struct listed){.size = (uint64_t)found->fts_statp->st_size,
                                           .is_executable = found->fts_statp->st_mode & S_IXUSR},
                           error);
    case FTS_DC:
        return error_set(error, STATUS_INVALID_ARGUMENT, "it is a link to a folder around it");
    case FTS_SLNONE:
        return error_set(error, STATUS_NOT_FOUND, "it is a link to nothing");
    case FTS_DEFAULT:
        if (is_root)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "it is neither a file nor a folder; send a pipe with --dtype uint8");
        meter_warn(pack->meter, "left out %s, which is a pipe, a socket or a device",
                   found->fts_path);
        return true;
    default:
        return error_set_errno(error, found->fts_errno, "cannot open it");
    }
}

static bool list_all(struct pack *pack, struct error *error)
{
    FTS *walk = fts_open((char *[]){(char *)pack->root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    if (!walk)
        return error_set_errno(error, errno, "%s: cannot open it", pack->root);
    const FTSENT *found;
    while ((found = fts_read(walk)) && meter_check(pack->meter, error) &&
           add_found(pack, found, error))
        continue;
    bool is_listed = found ? error_prefix(error, "%s", found->fts_path)
                           : !errno || error_set_errno(error, errno, "cannot list %s", pack->root);
    fts_close(walk);
    return is_listed;
}

bool pack_open(struct pack *pack, const char *root, bool is_streamed, struct meter *meter,
               struct error *error)
{
    *pack = (struct pack){.root = root, .meter = meter, .listing.is_streamed = is_streamed};
    if (strcmp(root, "-") == 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "standard input has no name or size; send it with --dtype uint8");
    return list_all(pack, error) &&
           ((pack->metadata = listing_encode(&pack->listing)) || error_no_memory(error));
}

bool pack_read(struct pack *pack, const struct listed *entry, void *into, uint64_t size,
               struct error *error)
{
    struct source *source = &pack->source;
    bool is_inside = pack->listing.is_folder;
    char path[2 * PATH_MAX];
    snprintf(path, sizeof(path), "%s%s%s", pack->root, is_inside ? "/" : "",
             is_inside ? entry->path : "");
    if (!source->stream && !source_open(source, path, pack->meter, error))
        return error_prefix(error, "%s", path);
    if (!source_read(source, into, size, error) ||
        (source->position == entry->size && !source_expect_end(source, error)))
        return error_prefix(error, "%s%s", path,
                            error->status == STATUS_INVALID_ARGUMENT ? " changed while it was read"
                                                                     : "");
    if (source->position == entry->size)
        source_close(source);
    return true;
}

void pack_close(struct pack *pack)
{
    source_close(&pack->source);
    listing_release(&pack->listing);
    free(pack->metadata);
}

#include "client/files/npz.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

bool npz_has_magic(struct bytes start)
{
    return bytes_start_with(start, bytes_of_string("PK\3\4")) ||
           bytes_start_with(start, bytes_of_string("PK\5\6"));
}

static bool refuse(zip_error_t *cause, struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "cannot read it as .npz: %s",
                     zip_error_strerror(cause));
}

bool npz_open(struct npz *npz, const struct source *file, struct error *error)
{
    if (!file->has_size)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a .npz archive cannot be read from a pipe; name its file");
    int fd = fcntl(fileno(file->stream), F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return error_set_errno(error, errno, "cannot open it");
    int code = 0;
    if ((npz->archive = zip_fdopen(fd, 0, &code))) {
        npz->count = (size_t)zip_get_num_entries(npz->archive, 0);
        return zip_name_locate(npz->archive, "data.pkl", ZIP_FL_NODIR) < 0 ||
               error_set(error, STATUS_INVALID_ARGUMENT,
                         "it is PyTorch's archive of pickles, not .npz; send it with --files");
    }
    close(fd);
    zip_error_t cause;
    zip_error_init_with_code(&cause, code);
    refuse(&cause, error);
    zip_error_fini(&cause);
    return false;
}

static ssize_t read_member(void *cookie, char *into, size_t size)
{
    struct npz *npz = cookie;
    zip_int64_t count = zip_fread(npz->member, into, size);
    npz->is_damaged |= count < 0;
    if (count < 0)
        errno = EIO;
    return (ssize_t)count;
}

static void close_member(struct npz *npz)
{
    if (npz->member)
        zip_fclose(npz->member);
    npz->member = NULL;
}

bool npz_open_member(struct npz *npz, size_t position, const char **name, struct source *contents,
                     struct meter *meter, struct error *error)
{
    *contents = (struct source){0};
    close_member(npz);
    zip_stat_t status;
    if (zip_stat_index(npz->archive, position, 0, &status) != 0 ||
        !(npz->member = zip_fopen_index(npz->archive, position, 0)))
        return refuse(zip_get_error(npz->archive), error);
    *name = status.name;
    FILE *stream = fopencookie(npz, "rb", (cookie_io_functions_t){.read = read_member});
    if (!stream)
        return error_no_memory(error);
    if (!source_adopt(contents, stream, meter, error))
        return false;
    contents->has_size = true;
    contents->size = status.size;
    return true;
}

bool npz_explain(const struct npz *npz, struct error *error)
{
    return npz->is_damaged && refuse(zip_file_get_error(npz->member), error);
}

void npz_close(struct npz *npz)
{
    close_member(npz);
    if (npz->archive)
        zip_discard(npz->archive);
}

#include "common/callstack/archive.h"

#include "common/callstack/opcodes.h"

#include <endian.h>
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zip.h>

#define HANDLE_MAP_NAME "/callstack_debug_map.pkl"
#define MODULE_NAME "/data.pkl"
#define SOURCE_RANGES_SUFFIX ".debug_pkl"
#define TOP_CLASS_SEARCH 4096

#define HOW_TO_EXPORT                                                               \
    "script or trace the model, and save it with model._save_for_lite_interpreter(" \
    "path, _save_mobile_debug_info=True)"

/* Where libzip gets its bytes. A mapping would fault if the file shrank, so this reads. */
struct archive_input {
    int fd; /* or -1 for `memory` */
    const uint8_t *memory;
    uint64_t size;
    uint64_t offset;
    uint64_t allowance; /* how much more may be read */
    bool is_opening;
    bool failed; /* then `error` says more than libzip can */
    struct error *error;
    zip_error_t zip_error;
};

static bool read_at(struct archive_input *input, uint8_t *output, size_t size, uint64_t offset)
{
    if (input->memory) {
        memcpy(output, input->memory + offset, size);
        return true;
    }
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(input->fd, output + done, size - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return error_set_errno(input->error, errno, "cannot read the archive");
        if (got == 0)
            return error_set(input->error, STATUS_ABORTED, "the archive shrank while it was read");
        done += (size_t)MAX(got, 0);
    }
    return true;
}

static uint64_t number_at(const uint8_t *data)
{
    uint64_t value;
    memcpy(&value, data, sizeof(value));
    return le64toh(value);
}

/* libzip fills a table for all the entries that a zip64 end record claims before it reads one, and
 * a sparse file can claim billions. So such a record must not reach it. */
static bool claims_too_many_entries(const struct archive_input *input, const uint8_t *data,
                                    size_t size)
{
    enum {
        ENTRY_COUNT_AT = 32,
        DIRECTORY_SIZE_AT = 40,
        RECORD_SIZE = 56
    };
    const uint8_t *end = data + size;
    for (; (data = memmem(data, (size_t)(end - data), "PK\6\6", 4)); data++)
        if (end - data >= RECORD_SIZE && number_at(data + ENTRY_COUNT_AT) > ARCHIVE_ENTRIES_MAX &&
            number_at(data + DIRECTORY_SIZE_AT) <= input->size)
            return true;
    return false;
}

static bool read_next(struct archive_input *input, uint8_t *output, size_t size)
{
    if (size > input->allowance)
        return error_set(input->error, STATUS_INVALID_ARGUMENT, "the archive's %s too large",
                         input->is_opening ? "directory is" : "debug records are");
    if (!read_at(input, output, size, input->offset))
        return false;
    if (input->is_opening && claims_too_many_entries(input, output, size))
        return error_set(input->error, STATUS_INVALID_ARGUMENT,
                         "the archive has more than %d entries", ARCHIVE_ENTRIES_MAX);
    input->allowance -= size;
    input->offset += size;
    return true;
}

static zip_int64_t serve_read(struct archive_input *input, void *output, uint64_t size)
{
    size = MIN(size, input->size - input->offset);
    if (!input->failed && (size == 0 || read_next(input, output, size)))
        return (zip_int64_t)size;
    input->failed = true;
    zip_error_set(&input->zip_error, ZIP_ER_READ, EIO);
    return -1;
}

static zip_int64_t serve_seek(struct archive_input *input, void *arguments, uint64_t size)
{
    zip_int64_t offset = zip_source_seek_compute_offset(input->offset, input->size, arguments, size,
                                                        &input->zip_error);
    if (offset < 0)
        return -1;
    input->offset = (uint64_t)offset;
    return 0;
}

static zip_int64_t serve_stat(const struct archive_input *input, zip_stat_t *status)
{
    zip_stat_init(status);
    status->size = input->size;
    status->valid = ZIP_STAT_SIZE;
    return sizeof(*status);
}

static zip_int64_t serve(void *state, void *data, zip_uint64_t size, zip_source_cmd_t command)
{
    struct archive_input *input = state;
    switch (command) {
    case ZIP_SOURCE_READ:
        return serve_read(input, data, size);
    case ZIP_SOURCE_SEEK:
        return serve_seek(input, data, size);
    case ZIP_SOURCE_TELL:
        return (zip_int64_t)input->offset;
    case ZIP_SOURCE_STAT:
        return serve_stat(input, data);
    case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&input->zip_error, data, size);
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    default:
        return 0;
    }
}

static bool refuse(struct archive_input *input, const char *what, const char *cause)
{
    if (!input->failed)
        error_set(input->error, STATUS_INVALID_ARGUMENT, "%s: %s", what, cause);
    return false;
}

/* Reads `size` bytes, or as many as the entry has, into `output`. With `is_whole` it must have
 * exactly so many, and reading past them checks its CRC. -1 on failure. */
static zip_int64_t read_entry(struct archive_input *input, zip_t *zip, zip_uint64_t index,
                              uint8_t *output, size_t size, bool is_whole)
{
    zip_file_t *file = zip_fopen_index(zip, index, 0);
    if (!file) {
        refuse(input, "damaged archive", zip_strerror(zip));
        return -1;
    }
    zip_int64_t got = zip_fread(file, output, size);
    uint8_t beyond;
    if (got < 0 || (is_whole && ((size_t)got != size || zip_fread(file, &beyond, 1) != 0))) {
        bool has_cause = zip_error_code_zip(zip_file_get_error(file)) != ZIP_ER_OK;
        refuse(input, "damaged archive",
               has_cause ? zip_file_strerror(file) : "a record is not of its stated size");
        got = -1;
    }
    zip_fclose(file);
    return got;
}

static bool read_record(struct archive_input *input, zip_t *zip, zip_uint64_t index,
                        enum record_kind kind, struct records *records)
{
    zip_stat_t status;
    if (zip_stat_index(zip, index, 0, &status) < 0)
        return refuse(input, "damaged archive", zip_strerror(zip));
    struct archive_record *record = records_add(records, kind, status.size, input->error);
    return record && read_entry(input, zip, index, record->data, record->size, true) >= 0;
}

/* data.pkl opens with a GLOBAL that names the module's class: "MODULE\nCLASS\n". */
static bool read_top_class(struct archive_input *input, zip_t *zip, zip_uint64_t index,
                           struct records *records)
{
    static const uint8_t opening[] = {PICKLE_PROTO, PICKLE_PROTOCOL, PICKLE_GLOBAL};
    uint8_t head[TOP_CLASS_SEARCH];
    zip_int64_t size = read_entry(input, zip, index, head, sizeof(head), false);
    if (size < 0)
        return false;
    if (!bytes_start_with((struct bytes){head, (size_t)size},
                          (struct bytes){opening, sizeof(opening)}))
        return true;
    const uint8_t *before = memchr(head, '\n', (size_t)size);
    const uint8_t *after =
        before ? memchr(before + 1, '\n', (size_t)(head + size - before - 1)) : NULL;
    return !after ||
           records_copy(records, RECORD_TOP_CLASS,
                        (struct bytes){before + 1, (size_t)(after - before - 1)}, input->error);
}

/* Splits an entry's name into its top folder and the rest, which starts with '/' or is empty. */
static const char *name_in_folder(zip_t *zip, zip_uint64_t index, struct bytes *folder)
{
    const char *name = zip_get_name(zip, index, ZIP_FL_ENC_RAW);
    name = name ? name : "";
    *folder = (struct bytes){(const uint8_t *)name, strcspn(name, "/")};
    return name + folder->size;
}

static bool names_source_ranges(const char *name)
{
    const char *suffix = strrchr(name, '.');
    return suffix && strcmp(suffix, SOURCE_RANGES_SUFFIX) == 0;
}

static bool read_records(struct archive_input *input, zip_t *zip, struct records *records)
{
    zip_uint64_t count = (zip_uint64_t)zip_get_num_entries(zip, 0);
    zip_uint64_t map = 0;
    struct bytes model_folder = {0};
    while (map < count && strcmp(name_in_folder(zip, map, &model_folder), HANDLE_MAP_NAME) != 0)
        map++;
    if (map == count)
        return refuse(input, "the archive has no map of debug handles", HOW_TO_EXPORT);

    bool done = read_record(input, zip, map, RECORD_HANDLE_MAP, records);
    for (zip_uint64_t i = 0; done && i < count; i++) {
        struct bytes folder;
        const char *name = name_in_folder(zip, i, &folder);
        if (!bytes_equal(folder, model_folder))
            continue;
        if (names_source_ranges(name))
            done = read_record(input, zip, i, RECORD_SOURCE_RANGES, records);
        else if (strcmp(name, MODULE_NAME) == 0)
            done = read_top_class(input, zip, i, records);
    }
    return done;
}

static bool check_format(struct archive_input *input)
{
    uint8_t head[8];
    if (input->size < sizeof(head))
        return refuse(input, "not a PyTorch archive", input->size ? "too short" : "it is empty");
    if (!read_at(input, head, sizeof(head), 0))
        return false;
    if (memcmp(head + 4, "PTMF", 4) == 0)
        return refuse(input, "a flatbuffer model has no map of debug handles",
                      HOW_TO_EXPORT " and without _use_flatbuffer");
    return memcmp(head, "PK", 2) == 0 ||
           refuse(input, "not a PyTorch archive, which is a zip file", HOW_TO_EXPORT);
}

static bool read_archive(struct archive_input *input, struct records *records)
{
    if (!check_format(input))
        return false;
    zip_error_t cause;
    zip_error_init(&cause);
    zip_error_init(&input->zip_error);
    input->is_opening = true;
    input->allowance = ARCHIVE_DIRECTORY_MAX;
    zip_source_t *source = zip_source_function_create(serve, input, &cause);
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &cause) : NULL;
    bool done = false;
    if (zip) {
        input->is_opening = false;
        input->allowance = 2 * RECORDS_SIZE_MAX;
        done = !input->failed && read_records(input, zip, records);
        zip_discard(zip);
    } else {
        refuse(input, "damaged or incomplete archive", zip_error_strerror(&cause));
        zip_source_free(source);
    }
    zip_error_fini(&cause);
    zip_error_fini(&input->zip_error);
    return done;
}

bool archive_read_bytes(struct bytes archive, struct records *records, struct error *error)
{
    struct archive_input input = {
        .fd = -1, .memory = archive.data, .size = archive.size, .error = error};
    return read_archive(&input, records);
}

bool archive_read_file(int fd, struct records *records, struct error *error)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return error_set_errno(error, errno, "cannot read the archive");
    if (!S_ISREG(status.st_mode))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the archive is not a regular file; pass a file, a memfd or its bytes");
    struct archive_input input = {.fd = fd, .size = (uint64_t)status.st_size, .error = error};
    return read_archive(&input, records);
}

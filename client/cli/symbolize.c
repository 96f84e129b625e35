/* tensorctl symbolize: the call stacks in a PyTorch archive. */
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/callstack/archive.h"
#include "common/callstack/spool.h"
#include "common/callstack/traceback.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

static int open_archive(const char *path, struct error *error)
{
    if (strcmp(path, "-") == 0)
        return archive_spool(STDIN_FILENO, error);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        error_set_errno(error, errno, "cannot open the archive");
        return -1;
    }
    int spooled = archive_spool(fd, error);
    close(fd);
    return spooled;
}

static struct debug_table *load_table(const char *path, struct error *error)
{
    int fd = open_archive(path, error);
    if (fd < 0)
        return NULL;
    struct records records = {0};
    struct debug_table *table = archive_read_file(fd, &records, error)
                                    ? debug_table_load(&records, TABLE_SIZE_MAX, error)
                                    : NULL;
    records_release(&records);
    close(fd);
    return table;
}

/* One handle at a time, and one to a line, since a model may have very many. */
static bool print_as_json(const struct debug_table *table, const struct table_entry *entries,
                          size_t count, struct error *error)
{
    fputs("{\"handles\": [", stdout);
    for (size_t i = 0; i < count && !ferror(stdout); i++) {
        json_t *item = traceback_json(table, &entries[i]);
        if (!item)
            return error_no_memory(error);
        fputs(i ? ",\n" : "\n", stdout);
        json_print(stdout, item, JSON_ENSURE_ASCII);
        json_decref(item);
    }
    fputs("\n]}\n", stdout);
    return true;
}

static void print_as_text(const struct debug_table *table, const struct table_entry *entries,
                          size_t count)
{
    for (size_t i = 0; i < count && !ferror(stdout); i++) {
        printf("handle %" PRId64 "\n", entries[i].handle);
        traceback_print(stdout, table, &entries[i]);
    }
}

static bool refuse_handle(const struct debug_table *table, int64_t handle, struct error *error)
{
    if (table->entry_count == 0)
        return error_set(error, STATUS_NOT_FOUND, "the archive has no handles");
    return error_set(error, STATUS_NOT_FOUND,
                     "no handle %" PRId64 "; the archive's run from %" PRId64 " to %" PRId64,
                     handle, table->entries[0].handle,
                     table->entries[table->entry_count - 1].handle);
}

/* `handle` is NULL for all of them. */
static bool print_stacks(const struct debug_table *table, const int64_t *handle, bool as_json,
                         struct error *error)
{
    const struct table_entry *entries = handle ? debug_table_find(table, *handle) : table->entries;
    size_t count = handle ? 1 : table->entry_count;
    if (handle && !entries)
        return refuse_handle(table, *handle, error);
    if (as_json)
        return print_as_json(table, entries, count, error);
    print_as_text(table, entries, count);
    return true;
}

static enum exit_code symbolize(const struct invocation *call, struct error *error)
{
    const char *path = call->arguments[0];
    const char *wanted = call->arguments[1];
    int64_t handle = 0;
    if (wanted && !parse_integer(wanted, "HANDLE", INT64_MIN, INT64_MAX, &handle, error))
        return EXIT_USAGE;

    struct debug_table *table = load_table(path, error);
    bool done =
        table && print_stacks(table, wanted ? &handle : NULL, flag_is_set(call, &json_flag), error);
    debug_table_free(table);
    if (!done)
        error_prefix(error, "%s", path);
    return done ? EXIT_DONE : EXIT_FAILED;
}

const struct command symbolize_command = {
    .name = "symbolize",
    .arguments = "MODEL [HANDLE]",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Print the call stacks in a PyTorch archive",
    .details =
        "Prints every handle, or just HANDLE. MODEL may be - for standard input. Save it with\n"
        "model._save_for_lite_interpreter(path, _save_mobile_debug_info=True).\n"
        "No daemon is needed.\n",
    .flags = FLAGS(&json_flag),
    .run = symbolize,
};

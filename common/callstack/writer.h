/* Builds a debug table from stacks, and writes it as PyTorch's two pickles. It needs only libc.
 * One thread at a time may use a writer. */
#pragma once

#include "common/error.h"

/* PyTorch's reader recurses on a stack, and is known to manage this many frames. */
#define STACK_FRAMES_MAX 10000

/* One running function, and the place in it. Any field may be empty. */
struct stack_frame {
    /* Set on the frame that enters a module or a scope, and on no other: class "Block" and
     * instance "layers.3" add `layers.3(Block)` to the module path. An empty instance is written
     * as "top", which suits the outermost module, and an empty class as "Scope". */
    struct bytes module_class;
    struct bytes module_instance;
    struct bytes function;
    struct bytes file;
    int64_t line;      /* the number of the first line of `text` */
    struct bytes text; /* whole lines of source */
    /* The bytes of `text` to underline. Both 0: all but the white space around it. */
    size_t start;
    size_t end;
};

struct table_writer;

/* NULL without memory. */
struct table_writer *table_writer_new(void);

/* Accepts NULL. */
void table_writer_free(struct table_writer *writer);

/* Adds a copy of a stack, outermost frame first, under a handle not used before. `operation` says
 * what the innermost frame does, such as "publish". Equal strings, sources, modules and inner parts
 * of stacks are written once. A byte that is not valid UTF-8 becomes '?'. */
bool table_writer_add(struct table_writer *writer, int64_t handle, struct bytes operation,
                      const struct stack_frame *frames, size_t count, struct error *error);

/* Ends the table; call it once. The results are callstack_debug_map.pkl and a .debug_pkl, and last
 * as long as the writer. Such a table needs no top class: its modules are all in its frames. */
bool table_writer_finish(struct table_writer *writer, struct bytes *handle_map,
                         struct bytes *source_ranges, struct error *error);

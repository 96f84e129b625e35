/* What the writer writes, the reader reads. */
#include "common/callstack/frames.h"
#include "common/callstack/writer.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define TEXT(literal) bytes_of_string(literal)
#define POOL_SIZE 40
#define STACK_COUNT 300
#define DEPTH_MAX 12

static struct error error;

static struct debug_table *finish_and_load(struct table_writer *writer, size_t size_limit)
{
    struct bytes map;
    struct bytes ranges;
    struct records records = {0};
    ck_assert(table_writer_finish(writer, &map, &ranges, &error));
    ck_assert(records_copy(&records, RECORD_HANDLE_MAP, map, &error));
    ck_assert(records_copy(&records, RECORD_SOURCE_RANGES, ranges, &error));
    struct debug_table *table = debug_table_load(&records, size_limit, &error);
    records_release(&records);
    table_writer_free(writer);
    return table;
}

static struct debug_table *table_of(const struct stack_frame *frames, size_t count)
{
    struct table_writer *writer = table_writer_new();
    ck_assert(table_writer_add(writer, 0, TEXT("op"), frames, count, &error));
    return finish_and_load(writer, TABLE_SIZE_MAX);
}

static void assert_text(struct bytes actual, struct bytes expected)
{
    ck_assert_msg(bytes_equal(actual, expected), "\"%.*s\" is not \"%.*s\"", BYTES_FORMAT(actual),
                  BYTES_FORMAT(expected));
}

static size_t below(size_t bound)
{
    return (size_t)random() % bound;
}

static struct stack_frame random_frame(void)
{
    static const char *const names[] = {"forward", "Block", "caf\xc3\xa9", "a b\n", "3"};
    static const char *const texts[] = {"y = f(x)\n", "def f():\n    return \xce\xbb(\n  1)\n",
                                        "x\n"};
    struct stack_frame frame = {
        .function = TEXT(names[below(ARRAY_SIZE(names))]),
        .file = TEXT(names[below(ARRAY_SIZE(names))]),
        .line = (int64_t)below(1U << below(30)),
        .text = TEXT(texts[below(ARRAY_SIZE(texts))]),
    };
    frame.end = 1 + below(frame.text.size - 1);
    frame.start = below(frame.end);
    if (below(2)) {
        frame.module_class = TEXT(names[below(ARRAY_SIZE(names))]);
        frame.module_instance = TEXT(names[below(ARRAY_SIZE(names))]);
    }
    return frame;
}

struct stack {
    int64_t handle;
    size_t count;
    struct stack_frame frames[DEPTH_MAX];
    size_t shared; /* so many inner frames are those of the stack before */
};

static void make_stacks(struct stack *stacks)
{
    struct stack_frame pool[POOL_SIZE];
    for (size_t i = 0; i < POOL_SIZE; i++)
        pool[i] = random_frame();
    for (size_t i = 0; i < STACK_COUNT; i++) {
        struct stack *stack = &stacks[i];
        int64_t high_bits = (int64_t)below(1U << 30) << (10 + below(23));
        stack->handle = (below(2) ? high_bits : -high_bits) + (int64_t)i;
        stack->count = below(DEPTH_MAX + 1);
        stack->shared = i ? below(MIN(stack->count, stack[-1].count) + 1) : 0;
        for (size_t back = 1; back <= stack->count; back++)
            stack->frames[stack->count - back] = back <= stack->shared
                                                     ? stack[-1].frames[stack[-1].count - back]
                                                     : pool[below(POOL_SIZE)];
    }
}

static void assert_same_stack(const struct table_entry *entry, const struct stack *stack)
{
    struct frame_walk walk = frame_walk_start(entry);
    for (const struct stack_frame *frame = stack->frames; frame < stack->frames + stack->count;
         frame++) {
        const struct table_module *module = walk.call->module;
        assert_text(module ? module->class_name : TEXT(""), frame->module_class);
        assert_text(module ? module->instance : TEXT(""), frame->module_instance);
        ck_assert(frame_walk_next(&walk));
        assert_text(walk.function, frame->function);
        assert_text(range_file(walk.site), frame->file);
        assert_text(range_text(walk.site),
                    (struct bytes){frame->text.data + frame->start, frame->end - frame->start});
        int64_t line = frame->line;
        for (size_t i = 0; i < frame->start; i++)
            line += frame->text.data[i] == '\n';
        ck_assert_int_eq(range_line(walk.site), line);
    }
    ck_assert(!frame_walk_next(&walk));
}

static const struct table_node *inner_calls(const struct debug_table *table,
                                            const struct stack *stack, size_t count)
{
    const struct table_node *call = debug_table_find(table, stack->handle)->calls;
    for (size_t i = count; i < stack->count; i++)
        call = call->next;
    return call;
}

START_TEST(random_stacks_come_back_the_same_and_shared)
{
    static struct stack stacks[STACK_COUNT];
    srandom((unsigned)_i + 1);
    make_stacks(stacks);
    struct table_writer *writer = table_writer_new();
    for (const struct stack *stack = stacks; stack < stacks + STACK_COUNT; stack++)
        ck_assert(table_writer_add(writer, stack->handle, TEXT("op"), stack->frames, stack->count,
                                   &error));
    struct debug_table *table = finish_and_load(writer, TABLE_SIZE_MAX);
    ck_assert_msg(table, "%s", error.message);
    ck_assert_uint_eq(table->entry_count, STACK_COUNT);

    for (const struct stack *stack = stacks; stack < stacks + STACK_COUNT; stack++) {
        assert_same_stack(debug_table_find(table, stack->handle), stack);
        if (stack->shared == 0)
            continue;
        /* The call into the first shared frame has a site of its own, but the same module. */
        const struct table_node *ours = inner_calls(table, stack, stack->shared);
        const struct table_node *theirs = inner_calls(table, stack - 1, stack->shared);
        ck_assert_ptr_eq(ours->module, theirs->module);
        ck_assert_ptr_eq(ours->next, theirs->next);
    }
    debug_table_free(table);
}
END_TEST

START_TEST(module_paths_read_from_the_top)
{
    struct stack_frame frames[] = {
        {.function = TEXT("main")},
        {.module_class = TEXT("__main__.Model")},
        {.module_class = TEXT("..Block."), .module_instance = TEXT("layers.3")},
        {.module_class = TEXT("Block"), .module_instance = TEXT("SELF")},
        {.module_instance = TEXT("attn")},
    };
    struct debug_table *table = table_of(frames, ARRAY_SIZE(frames));
    uint8_t path[64];
    size_t size = module_path(table, table->entries, path, sizeof(path));
    assert_text((struct bytes){path, size}, TEXT("top(Model).layers.3(Block).attn(Scope)"));
    ck_assert_uint_eq(module_path(table, table->entries, path, 25), size);
    assert_text((struct bytes){path, 25}, TEXT("top(Model)....attn(Scope)"));
    debug_table_free(table);
}
END_TEST

static const struct {
    const char *text;
    size_t start;
    size_t end;
    const char *marked;
} ranges[] = {
    {"  call(x)  \r\n", 0, 0, "call(x)"}, {"call(x)", 0, 7, "call(x)"},
    {"call(x)\n", 4, SIZE_MAX, "(x)"},    {"call(x)", 5, 2, ""},
    {"a\xff\xc3z", 1, 4, "??z"},          {"", 0, 0, ""},
};

START_TEST(a_range_stays_inside_its_source)
{
    struct stack_frame frame = {
        .text = TEXT(ranges[_i].text), .start = ranges[_i].start, .end = ranges[_i].end};
    struct debug_table *table = table_of(&frame, 1);
    assert_text(range_text(table->entries->site), TEXT(ranges[_i].marked));
    ck_assert(!range_is_whole_source(table->entries->site));
    debug_table_free(table);
}
END_TEST

START_TEST(the_deepest_stack_loads_and_a_deeper_one_is_refused)
{
    static struct stack_frame frames[STACK_FRAMES_MAX + 1];
    struct table_writer *writer = table_writer_new();
    ck_assert(!table_writer_add(writer, 0, TEXT("op"), frames, STACK_FRAMES_MAX + 1, &error));
    ck_assert_str_eq(error.message, "a stack has 10001 frames; the limit is 10000");
    ck_assert(table_writer_add(writer, 0, TEXT("op"), frames, STACK_FRAMES_MAX, &error));
    struct debug_table *table = finish_and_load(writer, TABLE_SIZE_MAX);
    ck_assert_ptr_nonnull(table);
    size_t calls = 0;
    for (struct frame_walk walk = frame_walk_start(table->entries); frame_walk_next(&walk);)
        calls++;
    ck_assert_uint_eq(calls, STACK_FRAMES_MAX);
    debug_table_free(table);
}
END_TEST

START_TEST(a_repeated_handle_is_refused_and_spoils_nothing)
{
    struct table_writer *writer = table_writer_new();
    ck_assert(table_writer_add(writer, 7, TEXT("first"), NULL, 0, &error));
    ck_assert(!table_writer_add(writer, 7, TEXT("second"), NULL, 0, &error));
    ck_assert_int_eq(error.status, STATUS_ALREADY_EXISTS);
    struct debug_table *table = finish_and_load(writer, TABLE_SIZE_MAX);
    assert_text(debug_table_find(table, 7)->operation, TEXT("first"));
    ck_assert_ptr_null(debug_table_find(table, 8));
    debug_table_free(table);
}
END_TEST

START_TEST(a_table_keeps_to_its_size_limit)
{
    struct table_writer *writer = table_writer_new();
    for (int64_t handle = 0; handle < 1000; handle++)
        ck_assert(table_writer_add(writer, handle, TEXT("op"), NULL, 0, &error));
    ck_assert_ptr_null(finish_and_load(writer, 32 * KIB));
    ck_assert_int_eq(error.status, STATUS_RESOURCE_EXHAUSTED);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, random_stacks_come_back_the_same_and_shared, 0, 8);
    tcase_add_test(tests, module_paths_read_from_the_top);
    tcase_add_loop_test(tests, a_range_stays_inside_its_source, 0, ARRAY_SIZE(ranges));
    tcase_add_test(tests, the_deepest_stack_loads_and_a_deeper_one_is_refused);
    tcase_add_test(tests, a_repeated_handle_is_refused_and_spoils_nothing);
    tcase_add_test(tests, a_table_keeps_to_its_size_limit);
}

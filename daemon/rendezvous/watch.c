/* Telling a reader what the table holds: proto/watch.proto has the question and the answer.
 *
 * A watch parks where a read of its name would, and so wakes for the same events. It holds nothing,
 * and its answer ends it. After a lost link the reader simply asks again. */
#include "common/dtype.h"
#include "common/proto_convert.h"
#include "daemon/rendezvous/removal.h"
#include "daemon/rendezvous/staging.h"
#include "proto/watch.pb-c.h"

#include <stdlib.h>

#define ITEMS_MAX 256
#define ENTRIES_SEARCHED 1024
#define MARK_SIZE 32

/* No item takes more than this, with the longest name and shape. */
#define ITEM_BYTES_MAX KIB

struct page {
    Pb__News news;
    size_t bytes;
    Pb__NewsItem *pointers[ITEMS_MAX];
    Pb__NewsItem items[ITEMS_MAX];
    Pb__Meta metas[ITEMS_MAX];
};

static void answer(struct serve *serve, struct bytes news)
{
    static const struct tensor_meta nothing = {.dtype = DTYPE_UINT8, .rank = 1};
    struct wire_message message = {
        .type = WIRE_META_DATA_UPDATE,
        .request_index = serve->index,
        .number = serve_id(serve),
        .meta = &nothing,
        .news = news,
    };
    serve->rv->counters->meta_data_updates_sent++;
    peer_send(serve->peer, &message, false);
    serve_dismiss(serve);
}

static void add_item(struct page *page, const struct publication *publication, int64_t time)
{
    size_t position = page->news.n_items++;
    Pb__NewsItem *item = page->pointers[position] = &page->items[position];
    struct bytes name = publication->name->text;
    size_t base_size = publication->base->text.size;
    struct bytes user_data = publication->user_data;
    page->metas[position] = meta_to_proto(&publication->meta);
    pb__news_item__init(item);
    item->member = bytes_to_proto((struct bytes){name.data + base_size, name.size - base_size});
    item->step = publication->step;
    item->publication = publication->number;
    item->meta = &page->metas[position];
    item->mark = bytes_to_proto((struct bytes){user_data.data, MIN(user_data.size, MARK_SIZE)});
    item->ranks = publication->label.ranks;
    item->annex_bytes = publication_bytes(publication) - publication->meta.bytes;
    item->keep = publication->keep;
    item->age_ns = (uint64_t)(time - publication->since);
    page->bytes += pb__news_item__get_packed_size(item) + sizeof(uint32_t);
}

static void fill_page(const struct serve *serve, struct page *page)
{
    const struct watch *watch = &serve->watch;
    enum shelf shelf = watch->is_of_queue ? SHELF_ITEMS : SHELF_STEPS;
    int64_t time = now(serve->rv);
    pb__news__init(&page->news);
    page->news.items = page->pointers;
    page->bytes = 0;
    struct ordered_node *node = ordered_at_or_after(&serve->name->news, shelf, watch->after + 1);
    for (int seen = 0; node && node->major == shelf; seen++, node = ordered_next(node)) {
        if (seen == ENTRIES_SEARCHED || page->news.n_items == watch->limit ||
            page->bytes > NEWS_BYTES_MAX - ITEM_BYTES_MAX) {
            page->news.has_more = true;
            return;
        }
        const struct publication *publication = publication_in_news(node);
        page->news.cursor = publication->number;
        if (serve_wants_step(serve, publication->step) && !publication_is_doomed(publication))
            add_item(page, publication, time);
    }
    page->news.cursor = serve->rv->last_publication;
}

static struct cause *find_failure(const struct serve *serve)
{
    struct rule_search search = {.kinds = RULES_THAT_FAIL, .or_later = serve->options.newest};
    const struct rule *rule = serve->watch.ignores_failures
                                  ? NULL
                                  : rule_find(serve->rv, serve->name, serve->step, search);
    return rule ? rule->cause : NULL;
}

void watch_look(struct serve *serve)
{
    struct page page;
    fill_page(serve, &page);
    bool has_news = page.news.n_items || page.news.has_more;
    struct cause *failure = has_news ? NULL : find_failure(serve);
    if (failure) {
        serve_fail(serve, failure);
    } else if (has_news || serve->options.no_wait) {
        uint8_t packed[NEWS_BYTES_MAX];
        answer(serve, (struct bytes){packed, pb__news__pack(&page.news, packed)});
    } else {
        /* An item that is given back keeps its number, so a queue's watch must look behind it. */
        if (!serve->watch.is_of_queue)
            serve->watch.after = page.news.cursor;
        serve_park(serve);
    }
}

static bool read_watch(struct serve *serve, struct bytes question, struct error *error)
{
    struct arena arena;
    arena_init(&arena, 0);
    const Pb__Watch *watch = pb__watch__unpack(&arena.allocator, question.size, question.data);
    if (watch)
        serve->watch = (struct watch){
            .after = watch->boot == serve->rv->boot ? MIN(watch->after, INT64_MAX) : 0,
            .limit = watch->limit ? MIN(watch->limit, ITEMS_MAX) : ITEMS_MAX,
            .is_of_queue = watch->queue,
            .ignores_failures = watch->ignores_failures,
        };
    arena_release(&arena);
    return watch || error_set(error, STATUS_INVALID_ARGUMENT, "the watch's question is malformed");
}

void watch_start(struct serve *serve, struct bytes question)
{
    struct tensor_key prefix = name_key(serve->name, 0);
    struct error error;
    struct rendezvous *rv = serve->rv;
    struct bytes text = {0};
    if (serve->options.mode == MODE_LIST)
        text = bytes_of_string(rv->io->list(rv, &prefix, question, &error));
    else if (serve->options.mode == MODE_ASK)
        text = rv->io->ask(rv->host, serve->account, question, &error);
    if (serve->options.mode == MODE_WATCH && read_watch(serve, question, &error))
        watch_look(serve);
    else if (text.size)
        answer(serve, text);
    else
        serve_fail_with(serve, &error);
    bytes_free(&text);
}

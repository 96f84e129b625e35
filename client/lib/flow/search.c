#include "client/lib/flow/search.h"

#include "client/lib/tensor/member.h"
#include "client/lib/tensor/reading.h"
#include "client/lib/tensor/receive.h"

#include <inttypes.h>

static bool keep_keys(struct search *search, const struct tensord_gather_options *options,
                      struct error *error)
{
    tensord_op *op = search->lookout.op;
    size_t count = options->parts ? options->part_count : options->key_count;
    if (!options->parts && !options->keys)
        return true;
    search->keys =
        count <= UINT32_MAX ? arena_allocate(&flow_of(op)->arena, count * sizeof(char *)) : NULL;
    if (!search->keys)
        return error_no_memory(error);
    for (size_t i = 0; i < count; i++) {
        const char *key = options->parts ? options->parts[i].name : options->keys[i];
        search->keys[i] = key ? key : "";
        if (!flow_keep_text(op, &search->keys[i], error))
            return false;
    }
    search->key_count = count;
    return true;
}

static bool join_subscription(struct search *search, tensord_op *op,
                              tensord_subscription *subscription, struct error *error)
{
    if (subscription->client != op->client || subscription->is_searching)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the subscription is another client's, or another gather is using it");
    subscription->references++;
    search->subscription = subscription;
    search->is_subscribing = subscription->is_searching = true;
    search->census = &subscription->census;
    search->choice = CHOOSE_LATEST;
    struct lookout *lookout = &search->lookout;
    if (!lookout_init(lookout, op, subscription->hosts, search->census->host_count, true, error))
        return false;
    lookout->question.ignores_failures = lookout->is_for_later_steps_too = true;
    lookout->step = INT64_MIN;
    for (size_t i = 0; i < lookout->count; i++) {
        lookout->hosts[i].boot = search->census->hosts[i].boot;
        lookout->hosts[i].cursor = search->census->hosts[i].cursor;
    }
    return true;
}

static bool take_own_census(struct search *search, tensord_op *op,
                            const struct tensord_gather_options *options, struct error *error)
{
    struct lookout *lookout = &search->lookout;
    if (!lookout_init(lookout, op, options->hosts, options->host_count, false, error))
        return false;
    lookout->step = op->key.step;
    lookout->is_for_later_steps_too = op->flags & TENSORD_NEWEST;
    size_t size = lookout->count * sizeof(struct census_host);
    struct census_host *hosts = arena_allocate(&flow_of(op)->arena, size);
    if (!hosts)
        return error_no_memory(error);
    search->own_census =
        (struct census){.hosts = memset(hosts, 0, size), .host_count = lookout->count};
    search->census = &search->own_census;
    search->choice = CHOOSE_HIGHEST;
    return true;
}

bool search_init(struct search *search, tensord_op *op,
                 const struct tensord_gather_options *options,
                 bool (*on_news)(tensord_op *, size_t, Pb__News *, struct error *),
                 struct error *error)
{
    arena_init(&search->arena, SIZE_MAX);
    search->takes_any_ranks = options->mode == TENSORD_STAT;
    if (options->sources || options->joins)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a gather from hosts takes neither sources nor joins");
    if (!(options->subscription ? join_subscription(search, op, options->subscription, error)
                                : take_own_census(search, op, options, error)))
        return false;
    search->lookout.on_news = on_news;
    return keep_keys(search, options, error);
}

bool search_take_news(struct search *search, size_t host, Pb__News *news, struct error *error)
{
    bool ok = census_add(search->census, host, search->lookout.hosts[host].boot, news,
                         monotonic_now(), error);
    pb__news__free_unpacked(news, NULL);
    return ok;
}

static void free_found(struct search *search)
{
    for (size_t i = 0; i < search->count; i++)
        manifest_unref(search->manifests[i]);
    memo_unref(search->atlas ? &search->atlas->memo : NULL);
    manifest_unref(search->contents);
    arena_release(&search->arena);
    arena_init(&search->arena, SIZE_MAX);
    search->count = 0;
    search->atlas = NULL;
    search->contents = NULL;
}

void search_again(struct search *search)
{
    for (size_t i = 0; i < search->count; i++)
        flow_drop(search->sources[i].opened);
    free_found(search);
}

void search_end(struct search *search)
{
    if (search->is_subscribing)
        search->subscription->is_searching = false;
    search->is_subscribing = false;
}

void search_release(struct search *search)
{
    search_end(search);
    free_found(search);
    lookout_release(&search->lookout);
    census_release(&search->own_census);
    tensord_subscription_free(search->subscription);
}

void search_confirm(struct search *search)
{
    if (search->subscription && search->count)
        census_pass(search->census, &search->found);
}

bool search_note_loss(struct search *search, size_t position, const tensord_error *why)
{
    struct source *source = &search->sources[position];
    tensord_status status = tensord_error_status(why);
    if (status == TENSORD_NOT_FOUND || status == TENSORD_ABORTED)
        census_forget(search->census, source->host, source->key.publication);
    else if (status == TENSORD_UNAVAILABLE)
        lookout_mark_down(&search->lookout, source->host, why);
    else
        return false;
    source->is_lost = true;
    return true;
}

/* Says what the search lacks. `gap` may be NULL. */
static void fail(struct search *search, tensord_status status, const struct error *gap)
{
    const tensord_op *op = search->lookout.op;
    const struct edition *edition = &search->found.edition;
    struct error why;
    if (search->count && edition->ranks)
        error_set(&why, (enum status)status,
                  "\"%s\" step %" PRId64 " of run \"%s\" is incomplete: it lacks %s of %" PRIu32
                  "%s%s",
                  op->key.name, edition->step, edition->run, search->missing.text, edition->ranks,
                  gap ? ", and so " : "", gap ? gap->message : "");
    else if (search->subscription)
        error_set(&why, (enum status)status, "no host has a new step of \"%s\"", op->key.name);
    else
        error_set(&why, (enum status)status, "no host has \"%s\" step %" PRId64 "%s", op->key.name,
                  op->key.step, op->flags & TENSORD_NEWEST ? " or a later one" : "");
    lookout_fail(&search->lookout, &why);
}

static bool is_complete(const struct candidate *candidate)
{
    return candidate->ranks_found >= candidate->edition.ranks;
}

/* A name keeps one atlas of all its ranks, and one of only some. */
static uint64_t hash_of_atlas(const tensord_op *op, bool has_all_ranks)
{
    return cache_hash_name(&(struct op_key){"", op->key.space, op->key.name, 0, 0, 0}) +
           has_all_ranks;
}

static struct atlas *recall_atlas(const tensord_op *op, bool has_all_ranks)
{
    struct memo *memo =
        cache_recall_memo(op->client->cache, MEMO_ATLAS, hash_of_atlas(op, has_all_ranks));
    return memo ? CONTAINER_OF(memo, struct atlas, memo) : NULL;
}

/* That of a complete step of the same run, which tells what tensors the run has. Or NULL. */
static const struct atlas *recall_run(const struct search *search, const struct edition *edition)
{
    const struct atlas *atlas = recall_atlas(search->lookout.op, true);
    const struct manifest_notes *notes = atlas ? &atlas->manifests[0]->notes : NULL;
    return notes && notes->ranks == edition->ranks && strcmp(notes->run, edition->run) == 0 ? atlas
                                                                                            : NULL;
}

static bool add_source(struct search *search, const struct sighting *sighting,
                       const struct atlas *known, struct error *error)
{
    const tensord_op *op = search->lookout.op;
    struct member_name member;
    struct op_key key = {
        search->lookout.hosts[sighting->host].peer,           op->key.space,
        sighting->edition.ranks ? member.text : op->key.name, sighting->edition.step,
        search->census->hosts[sighting->host].boot,           sighting->publication};
    if (sighting->edition.ranks &&
        !member_name_of_shard(op->key.name, sighting->edition.run, sighting->rank, &member, error))
        return false;
    char *text = arena_allocate(&search->arena, op_key_size(&key));
    if (!text)
        return error_no_memory(error);
    size_t position = search->count++;
    search->sources[position] = (struct source){op_key_copy(&key, text),
                                                NULL,
                                                sighting->host,
                                                sighting->rank,
                                                sighting->bytes,
                                                sighting->has_annex,
                                                .is_kept = sighting->is_kept};
    struct manifest *last =
        known && position < known->source_count ? known->manifests[position] : NULL;
    bool is_same = last && sighting->edition.ranks && last->payload_size == sighting->bytes &&
                   memcmp(&last->mark, &sighting->mark, sizeof(last->mark)) == 0;
    search->manifests[position] = is_same ? manifest_ref(last) : NULL;
    return true;
}

/* Replicas begin at a random one, so that readers spread, and leave out any that differs from it.
 */
static bool list_sources(struct search *search, const struct candidate *candidate,
                         struct error *error)
{
    search->found = *candidate;
    search->found.sightings = NULL;
    search->missing = census_missing_ranks(search->census, candidate);
    search->sources = arena_allocate(&search->arena, candidate->count * sizeof(struct source));
    search->manifests = arena_allocate(&search->arena, candidate->count * sizeof(void *));
    if (!search->sources || !search->manifests)
        return error_no_memory(error);
    const struct atlas *known = recall_atlas(search->lookout.op, is_complete(candidate));
    const struct sighting *first = NULL;
    size_t start = candidate->edition.ranks ? 0 : random_number() % candidate->count;
    for (size_t i = 0; i < candidate->count; i++) {
        const struct sighting *sighting = &candidate->sightings[(start + i) % candidate->count];
        if (!search->census->hosts[sighting->host].is_up)
            continue;
        first = first ? first : sighting;
        if ((candidate->edition.ranks || sighting->look == first->look) &&
            !add_source(search, sighting, known, error))
            return false;
    }
    return true;
}

static void open_candidate(struct search *search, const struct candidate *candidate)
{
    tensord_op *op = search->lookout.op;
    struct error error;
    if (!list_sources(search, candidate, &error)) {
        flow_fail(op, &error);
        return;
    }
    struct tensord_receive_options options = {
        .flags = (op->flags & TENSORD_LOW_PRIORITY) | TENSORD_NO_WAIT | TENSORD_FAIL_FAST,
        .mode = TENSORD_OPEN,
        .timeout_ns = lookout_time_left(&search->lookout),
    };
    op_clear_timer(op);
    for (size_t i = 0; i < search->count; i++) {
        struct source *source = &search->sources[i];
        if ((!i || (search->found.edition.ranks && !search->manifests[i])) &&
            !(source->opened = flow_start(op, &receive_type, &options, &source->key)))
            return;
    }
}

/* A host that is away may have had only replicas. Unless the tensors' names are known there is no
 * telling, since it may as well have had tensors that no other rank names. */
static bool may_do_without_ranks(const struct search *search, const struct edition *edition)
{
    const struct lookout *lookout = &search->lookout;
    return lookout_count(lookout, HOST_CURRENT) < lookout->count &&
           !lookout_count(lookout, HOST_REFUSING) && (search->keys || recall_run(search, edition));
}

static bool is_worth_trying(struct search *search, const struct candidate *incomplete)
{
    struct identity identity = {0};
    if (!may_do_without_ranks(search, &incomplete->edition))
        return false;
    for (size_t i = 0; i < incomplete->count; i++) {
        const struct sighting *sighting = &incomplete->sightings[i];
        const uint64_t words[] = {sighting->host, sighting->publication,
                                  search->census->hosts[sighting->host].is_up};
        identity_add(&identity, words, sizeof(words));
    }
    bool is_new = memcmp(&identity, &search->tried, sizeof(identity)) != 0;
    search->tried = identity;
    return is_new;
}

static bool choose_incomplete(struct search *search, struct candidate *candidate)
{
    const struct lookout *lookout = &search->lookout;
    if (!census_choose(search->census, CHOOSE_INCOMPLETE, candidate))
        return false;
    if (!search->verdict && lookout_count(lookout, HOST_GIVEN_UP))
        search->verdict = TENSORD_UNAVAILABLE;
    return search->takes_any_ranks || search->verdict || is_worth_trying(search, candidate);
}

static void look(struct search *search)
{
    struct lookout *lookout = &search->lookout;
    struct candidate candidate;
    if (!lookout_listen(lookout))
        return;
    for (size_t i = 0; i < lookout->count; i++)
        search->census->hosts[i].is_up =
            lookout->hosts[i].state == HOST_CURRENT || lookout->hosts[i].state == HOST_REFUSING;
    if (lookout_expects_more(lookout)) {
        lookout_ask(lookout);
        return;
    }
    search->verdict = lookout_verdict(lookout);
    if (census_choose(search->census, search->choice, &candidate) ||
        choose_incomplete(search, &candidate))
        open_candidate(search, &candidate);
    else if (search->verdict)
        fail(search, search->verdict, NULL);
    else
        lookout_ask(lookout);
}

static bool collect_manifests(struct search *search, struct error *error)
{
    for (size_t i = 0; i < search->count; i++) {
        const struct source *source = &search->sources[i];
        if (search->manifests[i])
            continue;
        struct manifest *manifest = reading_of(source->opened)->manifest;
        if (!manifest || !manifest->notes.ranks || manifest->notes.rank != source->rank)
            return error_set(error, STATUS_DATA_LOSS, "\"%s\" is not the group of rank %" PRIu32,
                             source->key.name, source->rank);
        search->manifests[i] = manifest_ref(manifest);
    }
    return true;
}

static bool make_atlas(struct search *search, struct error *error)
{
    tensord_op *op = search->lookout.op;
    if (!collect_manifests(search, error))
        return false;
    struct atlas *known = recall_atlas(op, is_complete(&search->found));
    if (known && atlas_fits(known, search->manifests, search->count)) {
        known->memo.references++;
        search->atlas = known;
    } else {
        client_unlock(op->client);
        search->atlas = atlas_new(search->manifests, search->count, error);
        client_relock(op->client);
        if (!search->atlas)
            return false;
        search->atlas->memo.hash = hash_of_atlas(op, is_complete(&search->found));
        cache_keep_memo(op->client->cache, MEMO_ATLAS, &search->atlas->memo);
    }
    search->contents = atlas_describe(search->atlas, &search->manifests[0]->notes, error);
    return search->contents;
}

static bool check_coverage(const struct search *search, struct error *gap)
{
    const struct atlas *earlier = search->keys ? NULL : recall_run(search, &search->found.edition);
    for (size_t i = 0; i < search->key_count; i++)
        if (!atlas_check_coverage(search->atlas, search->keys[i], gap))
            return false;
    for (size_t i = 0; earlier && i < earlier->count; i++)
        if (!atlas_check_coverage(search->atlas, earlier->entries[i].tiling.whole.name, gap))
            return false;
    return search->keys || atlas_check_coverage(search->atlas, NULL, gap);
}

static void look_again(struct search *search)
{
    search_again(search);
    flow_wake(search->lookout.op);
}

static bool accept_ranks(struct search *search)
{
    struct error error;
    if (!make_atlas(search, &error))
        return flow_fail(search->lookout.op, &error);
    if (is_complete(&search->found) || search->takes_any_ranks)
        return true;
    bool is_covered = check_coverage(search, &error);
    if (is_covered && may_do_without_ranks(search, &search->found.edition))
        return true;
    if (search->verdict)
        fail(search, search->verdict, is_covered ? NULL : &error);
    else
        look_again(search);
    return false;
}

/* False if any has failed, and the search then goes on without it if it can. */
static bool check_openings(struct search *search)
{
    bool are_open = true;
    for (size_t i = 0; i < search->count; i++) {
        const tensord_op *opened = search->sources[i].opened;
        if (!opened || !opened->error)
            continue;
        are_open = false;
        if (search->verdict && !is_complete(&search->found)) {
            fail(search, search->verdict, NULL);
            return false;
        }
        if (!search_note_loss(search, i, opened->error))
            return flow_fail_with(search->lookout.op, api_error_copy(opened->error));
    }
    if (!are_open)
        look_again(search);
    return are_open;
}

bool search_advance(struct search *search)
{
    if (!search->count) {
        look(search);
        return false;
    }
    for (size_t i = 0; i < search->count; i++)
        if (search->sources[i].opened && !op_has_ended(search->sources[i].opened))
            return false;
    if (!check_openings(search) || (search->found.edition.ranks && !accept_ranks(search)))
        return false;
    lookout_stop(&search->lookout);
    return true;
}

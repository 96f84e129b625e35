#include "client/lib/flow/census.h"

#include "client/lib/base/api.h"
#include "client/lib/base/hash.h"
#include "client/lib/tensor/member.h"
#include "common/proto_convert.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* While one rank is stuck, the others may go on publishing for ever. */
#define SIGHTINGS_MAX (4 * (size_t)TENSORD_RANKS_MAX)

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

void census_release(struct census *census)
{
    free(census->sightings);
}

static int compare_runs(const struct edition *a, const struct edition *b)
{
    return a->ranks != b->ranks ? ORDER(a->ranks, b->ranks) : strcmp(a->run, b->run);
}

static int compare_editions(const struct edition *a, const struct edition *b)
{
    int order = compare_runs(a, b);
    return order ? order : ORDER(a->step, b->step);
}

static int compare_keys(const struct sighting *a, const struct sighting *b)
{
    int order = compare_editions(&a->edition, &b->edition);
    if (order)
        return order;
    return a->rank != b->rank ? ORDER(a->rank, b->rank) : ORDER(a->host, b->host);
}

static int compare_sightings(const void *a, const void *b)
{
    const struct sighting *first = a;
    const struct sighting *second = b;
    int order = compare_keys(first, second);
    return order ? order : ORDER(first->publication, second->publication);
}

static void remove_where(struct census *census,
                         bool (*is_gone)(const struct sighting *sighting, const void *argument),
                         const void *argument)
{
    size_t kept = 0;
    for (size_t i = 0; i < census->count; i++)
        if (!is_gone(&census->sightings[i], argument))
            census->sightings[kept++] = census->sightings[i];
    census->count = kept;
}

/* With a `publication` of 0, it stands for all of its host's. */
static bool is_like(const struct sighting *sighting, const void *argument)
{
    const struct sighting *pattern = argument;
    return sighting->host == pattern->host &&
           (!pattern->publication || sighting->publication == pattern->publication);
}

void census_forget(struct census *census, size_t host, uint64_t publication)
{
    remove_where(census, is_like, &(struct sighting){.host = host, .publication = publication});
}

static bool is_no_later(const struct sighting *sighting, const void *time)
{
    return sighting->time <= *(const int64_t *)time;
}

static void forget_older_half(struct census *census)
{
    int64_t first = INT64_MAX;
    int64_t last = INT64_MIN;
    for (size_t i = 0; i < census->count; i++) {
        first = MIN(first, census->sightings[i].time);
        last = MAX(last, census->sightings[i].time);
    }
    remove_where(census, is_no_later, &(int64_t){first + (last - first) / 2});
}

/* Skips an item that no library has published as a shard. */
static bool read_item(const Pb__NewsItem *item, struct sighting *sighting)
{
    struct tensor_meta meta;
    struct error ignored;
    *sighting = (struct sighting){
        .edition = {item->ranks, item->step, ""},
        .publication = item->publication,
        .is_kept = item->keep,
        .has_annex = item->annex_bytes,
    };
    if (!item->publication || !meta_from_proto(item->meta, &meta, &ignored))
        return false;
    bool is_group = group_mark_read(bytes_from_proto(item->mark), &sighting->mark);
    const uint64_t words[] = {meta.dtype, meta.dead, meta.bytes, sighting->mark.hash};
    sighting->bytes = meta.bytes;
    sighting->look = XXH3_64bits_withSeed(meta.dims, meta.rank * sizeof(uint64_t),
                                          XXH3_64bits(words, sizeof(words)));
    if (!item->ranks)
        return !item->member.len;
    return is_group && item->ranks <= TENSORD_RANKS_MAX &&
           member_parse_shard(bytes_from_proto(item->member), sighting->edition.run,
                              &sighting->rank) &&
           sighting->rank < item->ranks;
}

/* Whether a plain publication only repeats, on a slower host, a step that has been passed. If its
 * host's own steps go back, or start below that one, the producer has rolled back or restarted. */
static bool is_late_replica(const struct census *census, const struct census_host *host,
                            int64_t step)
{
    const struct edition *passed = &census->passed.edition;
    if (!census->has_passed || passed->ranks || step > passed->step)
        return false;
    if (step == passed->step)
        return !host->has_plain_step || host->plain_step != step;
    return host->has_plain_step && host->plain_step < step;
}

static void meet_daemon(struct census *census, size_t position, uint64_t boot)
{
    struct census_host *host = &census->hosts[position];
    census_forget(census, position, 0);
    host->is_alias = false;
    for (size_t i = 0; i < census->host_count; i++)
        host->is_alias |= census->hosts[i].boot == boot && !census->hosts[i].is_alias;
    host->boot = boot;
}

bool census_add(struct census *census, size_t position, uint64_t boot, const Pb__News *news,
                int64_t now, struct error *error)
{
    struct census_host *host = &census->hosts[position];
    if (host->boot != boot)
        meet_daemon(census, position, boot);
    if (census->count >= SIGHTINGS_MAX)
        forget_older_half(census);
    if (!array_reserve(&census->sightings, &census->capacity, census->count + news->n_items,
                       sizeof(struct sighting), error))
        return false;
    host->cursor = news->cursor;
    for (size_t i = 0; !host->is_alias && i < news->n_items; i++) {
        struct sighting *sighting = &census->sightings[census->count];
        if (!read_item(news->items[i], sighting))
            continue;
        int64_t time = now - (int64_t)MIN(news->items[i]->age_ns, DURATION_MAX);
        sighting->host = position;
        sighting->time = host->last_time = host->last_time ? MAX(time, host->last_time + 1) : time;
        bool is_plain = !sighting->edition.ranks;
        census->count += !(is_plain && is_late_replica(census, host, sighting->edition.step));
        census->is_sorted = false;
        if (is_plain) {
            host->has_plain_step = true;
            host->plain_step = sighting->edition.step;
        }
    }
    return true;
}

/* A key that has been published again keeps only its last sighting. */
static void sort(struct census *census)
{
    struct sighting *sightings = census->sightings;
    if (census->is_sorted || !census->count)
        return;
    qsort(sightings, census->count, sizeof(*sightings), compare_sightings);
    size_t kept = 0;
    for (size_t i = 0; i < census->count; i++)
        if (i + 1 == census->count || compare_keys(&sightings[i], &sightings[i + 1]))
            sightings[kept++] = sightings[i];
    census->count = kept;
    census->is_sorted = true;
}

/* The candidate that begins with this sighting. A rank is there from its first replica on. */
static struct candidate tally(const struct census *census, const struct sighting *first)
{
    struct candidate candidate = {first->edition, first, .began = INT64_MAX, .time = INT64_MIN};
    size_t left = (size_t)(census->sightings + census->count - first);
    while (candidate.count < left &&
           !compare_editions(&first[candidate.count].edition, &first->edition))
        candidate.count++;
    int64_t time = INT64_MAX;
    for (size_t i = 0; i < candidate.count; i++) {
        const struct census_host *host = &census->hosts[first[i].host];
        if (host->is_up) {
            time = MIN(time, first[i].time);
            candidate.is_superseded |=
                !first->edition.ranks && host->plain_step != first->edition.step;
        }
        if (time == INT64_MAX || (i + 1 < candidate.count && first[i + 1].rank == first[i].rank))
            continue;
        candidate.ranks_found++;
        candidate.began = MIN(candidate.began, time);
        candidate.time = MAX(candidate.time, time);
        time = INT64_MAX;
    }
    return candidate;
}

static uint32_t count_missing(const struct candidate *candidate)
{
    return MAX(candidate->edition.ranks, 1) - candidate->ranks_found;
}

static bool is_eligible(const struct census *census, const struct candidate *candidate,
                        enum census_choice choice)
{
    const struct candidate *passed = &census->passed;
    if (!candidate->ranks_found || (choice == CHOOSE_INCOMPLETE) != (count_missing(candidate) != 0))
        return false;
    /* Slow ranks go on publishing steps that replicas have already supplied. */
    bool is_behind = choice == CHOOSE_INCOMPLETE &&
                     !compare_runs(&candidate->edition, &passed->edition) &&
                     candidate->edition.step <= passed->edition.step;
    return !census->has_passed || (candidate->time > passed->time && !is_behind);
}

/* Times from different hosts are off by how long their news took, so one host's order goes first.
 */
static bool is_better(const struct candidate *candidate, const struct candidate *best,
                      enum census_choice choice)
{
    if (choice == CHOOSE_LATEST && candidate->is_superseded != best->is_superseded)
        return best->is_superseded;
    if (count_missing(candidate) != count_missing(best))
        return count_missing(candidate) < count_missing(best);
    return candidate->time > best->time;
}

bool census_choose(struct census *census, enum census_choice choice, struct candidate *best)
{
    struct candidate in_run = {0}; /* with the latest time of its run */
    struct candidate chosen = {0};
    int64_t known_until = INT64_MIN;
    sort(census);
    for (size_t i = 0; i < census->count; i++)
        known_until = MAX(known_until, census->sightings[i].time);
    for (size_t i = 0; i < census->count;) {
        struct candidate candidate = tally(census, &census->sightings[i]);
        i += candidate.count;
        if (!is_eligible(census, &candidate, choice))
            continue;
        /* A run's steps come in rising order, so each takes the place of the one before. */
        bool goes_on = choice == CHOOSE_HIGHEST && in_run.count &&
                       !compare_runs(&candidate.edition, &in_run.edition);
        bool replaces = goes_on && chosen.sightings == in_run.sightings;
        if (goes_on)
            candidate.time = MAX(candidate.time, in_run.time);
        in_run = candidate;
        if (!chosen.count || replaces || is_better(&candidate, &chosen, choice))
            chosen = candidate;
    }
    chosen.known_until = known_until;
    *best = chosen;
    return chosen.count;
}

static bool is_passed(const struct sighting *sighting, const void *argument)
{
    const struct candidate *passed = argument;
    bool is_own =
        !sighting->edition.ranks || !compare_editions(&sighting->edition, &passed->edition);
    return sighting->time < passed->began || (is_own && sighting->time <= passed->known_until);
}

void census_pass(struct census *census, const struct candidate *candidate)
{
    if (census->has_passed && candidate->time <= census->passed.time)
        return;
    census->has_passed = true;
    census->passed = *candidate;
    census->passed.sightings = NULL;
    remove_where(census, is_passed, candidate);
}

static void add_ranks(struct ranks_text *result, uint32_t first, uint32_t stop)
{
    const size_t longest = sizeof(", 4294967295-4294967295, ...");
    size_t used = strlen(result->text);
    char *end = result->text + used;
    const char *separator = end[-1] == ' ' ? "" : ", ";
    if (first >= stop || end[-1] == '.')
        return;
    if (used + longest > sizeof(result->text))
        snprintf(end, sizeof(result->text) - used, ", ...");
    else if (first + 1 == stop)
        snprintf(end, longest, "%s%" PRIu32, separator, first);
    else
        snprintf(end, longest, "%s%" PRIu32 "-%" PRIu32, separator, first, stop - 1);
}

struct ranks_text census_missing_ranks(const struct census *census,
                                       const struct candidate *candidate)
{
    struct ranks_text result;
    uint32_t next = 0;
    snprintf(result.text, sizeof(result.text), count_missing(candidate) == 1 ? "rank " : "ranks ");
    for (size_t i = 0; i < candidate->count; i++) {
        const struct sighting *sighting = &candidate->sightings[i];
        if (census->hosts[sighting->host].is_up) {
            add_ranks(&result, next, sighting->rank);
            next = sighting->rank + 1;
        }
    }
    add_ranks(&result, next, candidate->edition.ranks);
    return result;
}

/* What some hosts have published under one name, as their news has told, and which step of which
 * run a reader should take. News tells only what has come, so an entry may have gone since. It does
 * no I/O. One thread at a time. */
#pragma once

#include "client/lib/tensor/manifest.h"
#include "proto/watch.pb-c.h"

/* One step of one run. Plain publications have no ranks, and an empty run. */
struct edition {
    uint32_t ranks;
    int64_t step;
    char run[TENSORD_RUN_MAX + 1];
};

/* One publication. */
struct sighting {
    struct edition edition;
    uint32_t rank;
    size_t host;
    uint64_t publication;
    int64_t time; /* when it was published, by this host's clock; it rises on each host */
    bool is_kept;
    uint64_t bytes;
    bool has_annex;
    struct group_mark mark; /* all zeros unless it is a group */
    uint64_t look;          /* a hash of its dtype, shape and mark */
};

struct census_host {
    uint64_t boot;
    uint64_t cursor;
    bool is_up;    /* its owner sets this; only such hosts' sightings count */
    bool is_alias; /* an earlier answer came from the same daemon */
    int64_t last_time;
    bool has_plain_step;
    int64_t plain_step; /* the last that it has published */
};

/* The sightings of one edition. */
struct candidate {
    struct edition edition;
    const struct sighting *sightings; /* by rank, until the census changes; some may not count */
    size_t count;
    uint32_t ranks_found;
    bool is_superseded; /* it is plain, and one of its hosts has published another step since */
    int64_t began;
    int64_t time;        /* when it became as complete as it is */
    int64_t known_until; /* the time of the census's latest sighting */
};

/* Start from zeros, with the first two set. */
struct census {
    struct census_host *hosts;
    size_t host_count;
    struct sighting *sightings;
    size_t count;
    size_t capacity;
    bool is_sorted;
    bool has_passed;
    struct candidate passed; /* the last that a subscriber has read */
};

void census_release(struct census *census);

bool census_add(struct census *census, size_t position, uint64_t boot, const Pb__News *news,
                int64_t now, struct error *error);

/* It turned out to have gone. */
void census_forget(struct census *census, size_t host, uint64_t publication);

enum census_choice {
    CHOOSE_HIGHEST,    /* the highest complete step of the run that completed one last */
    CHOOSE_LATEST,     /* the complete step that came last */
    CHOOSE_INCOMPLETE, /* the one that lacks the fewest ranks, and then the latest */
};

/* Only what came after the candidate that was passed counts. False if there is none. */
bool census_choose(struct census *census, enum census_choice choice, struct candidate *best);

/* A subscriber has read it, so neither it nor anything earlier is chosen again. */
void census_pass(struct census *census, const struct candidate *candidate);

/* "rank 3", or "ranks 1, 4-7" */
struct ranks_text {
    char text[160];
};
struct ranks_text census_missing_ranks(const struct census *census,
                                       const struct candidate *candidate);

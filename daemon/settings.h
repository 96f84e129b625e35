/* The settings in force. Durations are nanoseconds, sizes bytes.
 *
 * A reload replaces the contents in place, on the loop thread: read a value where it is used, and
 * keep no pointer to a string or list. Worker threads get copies. */
#pragma once

#include "common/util.h"

#define SETTING_AUTO (-1)

enum transport_choice {
    TRANSPORT_AUTO,
    TRANSPORT_RDMA,
    TRANSPORT_TCP,
};

enum log_level {
    LEVEL_ERROR,
    LEVEL_WARNING,
    LEVEL_INFO,
    LEVEL_DEBUG,
};

enum log_format {
    FORMAT_AUTO, /* the journal when stderr is connected to it, otherwise text */
    FORMAT_TEXT,
    FORMAT_JSON,
};

/* As Welcome.GpuDirect in proto/local.proto. */
enum gpu_direct {
    GPU_DIRECT_NO,
    GPU_DIRECT_YES,
    GPU_DIRECT_REQUIRED,
};

static const char *const gpu_direct_names[] = {"no", "yes", "required", NULL};

struct string_list {
    char **items;
    size_t count;
};

struct named_peer {
    char *name;
    char *address;
};

/* A [namespace NAME] section. "*" among the users means everyone. */
struct grant {
    char *space;
    struct string_list users;
    struct string_list groups;
};

struct rdma_settings {
    struct string_list device; /* empty: chosen */
    int64_t port;              /* or SETTING_AUTO */
    int64_t gid_index;         /* or SETTING_AUTO */
    int64_t pkey_index;        /* or SETTING_AUTO */
    int64_t lanes_per_rail;    /* or SETTING_AUTO */
    int64_t queue_depth;
    int64_t timeout;
    int64_t retry_count;
    int64_t service_level;
    int64_t mtu; /* bytes, or SETTING_AUTO */
    int64_t traffic_class;
    uint64_t max_registration; /* a larger region is registered in parts */
    uint64_t chunk_size;       /* the largest write; 0: chosen from the port's speed */
    uint64_t bulk_window;      /* bytes in flight on a bulk lane; 0: chosen likewise */
    bool relaxed_ordering;
};

struct tcp_settings {
    bool encrypt;
    int64_t streams;  /* bulk connections of a link */
    char *congestion; /* NULL: the system's */
};

struct gpu_settings {
    enum gpu_direct direct;
};

struct timeout_settings {
    int64_t receive;    /* a receive's default deadline */
    int64_t ttl;        /* the default life of tensors, failures and aborts */
    int64_t max_ttl;    /* the longest that may be asked for; 0: no limit */
    int64_t history;    /* how long a key that is gone is remembered */
    int64_t peer;       /* silence after which a link is lost */
    int64_t grace;      /* the wait for a cancel's answer before the link is reset */
    int64_t lease;      /* how long an unreachable reader keeps its claims */
    int64_t idle_link;  /* an unused link is closed after this */
    int64_t rdma_retry; /* how soon a link that fell back to TCP tries RDMA again */
    int64_t drain;      /* the wait for transfers on stopping */
};

struct limit_settings {
    uint64_t memory;
    uint64_t memory_per_user;
    uint64_t gpu_memory;
    int64_t user_share;    /* percent */
    uint64_t arriving;     /* bytes */
    uint64_t debug_tables; /* bytes */
    uint64_t bookkeeping;  /* bytes of range lists, user data and socket buffers */
    int64_t regions;
    int64_t descriptors;     /* for each client: its regions, and descriptors in transit */
    int64_t tensors;         /* with failures, aborts and promises */
    int64_t parked_requests; /* requests that this daemon is serving */
    int64_t receives;        /* requests that this daemon has made */
    int64_t clients;
    int64_t peers;
    int64_t unauthenticated;
    int64_t metadata_cache; /* entries */
    int64_t history;        /* entries */
};

struct settings {
    char *name;
    char *socket;
    bool socket_is_default;     /* then its folder is made if it is missing */
    bool socket_is_given;       /* by a socket unit */
    const char *private_folder; /* from --private, or NULL */
    int64_t socket_mode;
    char *socket_group; /* or NULL */
    char *listen;       /* port 0: any free one */
    char *advertise;    /* or NULL */
    enum transport_choice transport;
    char *key_file;           /* NULL only for a private daemon whose user has no home */
    char *key_original;       /* the file that key_file is systemd's copy of, or NULL */
    bool key_file_is_default; /* then it is made if it is missing */
    enum log_level log_level;
    enum log_format log_format;
    bool share_source; /* source text may cross to other hosts */
    char *metrics;     /* an address, or NULL */
    int64_t workers;
    int64_t busy_poll;

    struct named_peer *peers;
    size_t peer_count;
    struct grant *grants;
    size_t grant_count;

    struct rdma_settings rdma;
    struct tcp_settings tcp;
    struct gpu_settings gpu;
    struct timeout_settings timeouts;
    struct limit_settings limits;

    /* Sentences about what was asked for and is not in force. */
    struct string_list ignored;          /* the daemon behaves otherwise than was asked */
    struct string_list unused;           /* keys of a transport that is off, which do no harm */
    struct string_list awaiting_restart; /* changed by a reload, which cannot apply them */
};

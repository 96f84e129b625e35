/* What a client and its daemon can do beyond release 0.1.0. Each names its own in the greeting.
 * An older end ignores fields that it does not know, so check the bit before relying on one. */
#pragma once

enum local_feature {
    LOCAL_FEATURE_TRIM = 1 << 0,             /* the Trim event */
    LOCAL_FEATURE_PRIORITY = 1 << 1,         /* Receive.low_priority */
    LOCAL_FEATURE_WAIT_FOR_PEER = 1 << 2,    /* Receive.wait_for_peer */
    LOCAL_FEATURE_MORE_TOPICS = 1 << 3,      /* an unknown Query topic fails as UNIMPLEMENTED */
    LOCAL_FEATURE_DIES_WITH_CLIENT = 1 << 4, /* Publish.dies_with_client */
    LOCAL_FEATURE_INSIGHT = 1 << 5,          /* the Hint event, Awaiting and MODE_ASK */
    LOCAL_FEATURE_ANNEX = 1 << 6,            /* Publish.annex_bytes */
    LOCAL_FEATURE_GPU = 1 << 7,              /* Publish.is_on_gpu, Fetch, Supply and GpuNote */
    LOCAL_FEATURE_WATCH = 1 << 30,           /* MODE_WATCH, MODE_LIST and Publish.member_of */
};

/* The most that one Fetch asks for. */
#define GPU_FETCH_BYTES_MAX (16 << 20)

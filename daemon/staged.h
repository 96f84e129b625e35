/* Why a transfer of GPU memory is staged through host memory, and does not go directly. */
#pragma once

/* X(NAME, "name in status and metrics"). An upgrade saves counts in this order, so add at the end.
 * The first three are GpuNote.Reason in proto/local.proto. */
#define STAGED_REASON_LIST(X)       \
    X(NO_SUPPORT, "no_support")     \
    X(FAILED_PROOF, "failed_proof") \
    X(FAILED_PIN, "failed_pin")     \
    X(SWITCHED_OFF, "switched_off") \
    X(SAME_HOST, "same_host")       \
    X(TCP, "tcp")                   \
    X(CHECKSUM, "checksum")         \
    X(OLD_PEER, "old_peer")         \
    X(NO_RAIL, "no_rail")           \
    X(REGISTRATION, "registration")

enum staged_reason {
#define X(name, text) STAGED_##name,
    STAGED_REASON_LIST(X)
#undef X
    STAGED_REASON_COUNT,
};

/* Who may use a namespace. */
#pragma once

#include "daemon/rendezvous/rendezvous.h"

/* A user's own namespaces are its name, and its name followed by "/" and anything. */
bool space_is_own(struct bytes space, struct bytes user);

/* Gives an empty namespace the user's name, checks the key, and checks the settings' grants. */
bool key_admit(const struct settings *settings, struct tensor_key *key, bool is_prefix,
               struct bytes user, struct bytes groups, struct error *error);

/* The same for a local call. */
bool call_admit(const struct settings *settings, const struct call *call, bool is_prefix,
                struct tensor_key *key, struct error *error);

static inline bool same_user(const struct site *a, const struct site *b)
{
    return a->caller->account == b->caller->account;
}

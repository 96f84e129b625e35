/* A reference as text: tensord://ADDRESS/NAMESPACE/NAME?step=7&id=BOOT.PUBLICATION */
#pragma once

#include "client/lib/op/key.h"
#include "client/lib/tensord.h"
#include "common/error.h"

/* `key->peer` is the address. The caller frees the result. NULL without memory. */
char *reference_format(const struct op_key *key);

/* It points into `reference`. */
static inline struct op_key reference_key(const struct tensord_reference *reference)
{
    return (struct op_key){reference->address, reference->space, reference->name,
                           reference->step,    reference->boot,  reference->publication};
}

bool reference_parse(const char *text, struct tensord_reference *reference, struct error *error);

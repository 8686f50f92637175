/* The checks and the atomics that both ends share. */
#pragma once

#include "layers/rma/messages.h"

int rma_check_access(const struct rma_key *key, enum rma_kind kind, parcel_error *error);
int rma_check_extent(const struct rma_key *key, struct rma_extent extent, parcel_error *error);
/* For a counter or an atomic's word, in a window that begins at `base`. */
int rma_check_word(const struct rma_key *key, const void *base, uint64_t offset,
                   parcel_error *error);
int rma_refuse_stale(parcel_error *error);

/* Returns the word's old value. */
uint64_t rma_apply(unsigned char *word, enum rma_kind kind, uint64_t operand, uint64_t expected);

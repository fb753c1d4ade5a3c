/* A growing array and a hash map. Whatever returns false has run out of memory. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both containers are empty when zeroed. */
#define VECTOR(Item) struct { Item *items; size_t count, capacity; }
#define VECTOR_BYTES(vector) ((vector).capacity * sizeof *(vector).items)
/* Make room for `extra` more items. This may move the items. */
#define RESERVE(vector, extra)                        \
    ((vector).count + (extra) <= (vector).capacity || \
     vector_grow(&(vector).items, &(vector).capacity, (vector).count + (extra), sizeof *(vector).items))

/* Never grows past INT32_MAX items, so that an index fits an int32_t. */
bool vector_grow(void *items_address, size_t *capacity, size_t needed, size_t item_size);

typedef struct {
    uint64_t key;
    int32_t value;
    bool used;
} Slot;

/* Open addressing with linear probing, at most half full. Keys are never removed. */
typedef struct {
    Slot *slots;
    size_t count, capacity; /* the capacity is 0 or a power of two */
} Map;

/* Random in each process, so that no prompt can be made to pile its keys into one run of slots. */
extern uint64_t map_salt;

/* Make room for `extra` more keys. This may move the values. */
bool map_reserve(Map *map, size_t extra);
/* Set a key's value. There must be room for it. */
void map_put(Map *map, uint64_t key, int32_t value);

/* SplitMix64's finaliser. */
static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

/* Return a key's slot, or the unused one where it belongs. The map must have slots. */
static inline Slot *map_slot(const Map *map, uint64_t key) {
    size_t mask = map->capacity - 1, at = mix(key ^ map_salt) & mask;
    while (map->slots[at].used && map->slots[at].key != key) at = (at + 1) & mask;
    return &map->slots[at];
}

/* Return the address of a key's value, or NULL. */
static inline int32_t *map_find(const Map *map, uint64_t key) {
    if (!map->count) return NULL;
    Slot *slot = map_slot(map, key);
    return slot->used ? &slot->value : NULL;
}

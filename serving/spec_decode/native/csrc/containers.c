#include "containers.h"

#include <stdlib.h>
#include <string.h>

uint64_t map_salt;

bool vector_grow(void *items_address, size_t *capacity, size_t needed, size_t item_size) {
    size_t larger = *capacity ? 2 * *capacity : 64;
    if (larger < needed) larger = needed;
    if (larger > INT32_MAX) return false;
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = realloc(items, larger * item_size);
    if (!items) return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = larger;
    return true;
}

bool map_reserve(Map *map, size_t extra) {
    size_t needed = 2 * (map->count + extra);
    if (needed <= map->capacity) return true;
    Map larger = {.count = map->count, .capacity = 64};
    while (larger.capacity < needed) larger.capacity *= 2;
    larger.slots = calloc(larger.capacity, sizeof(Slot));
    if (!larger.slots) return false;
    for (size_t at = 0; at < map->capacity; at++)
        if (map->slots[at].used) *map_slot(&larger, map->slots[at].key) = map->slots[at];
    free(map->slots);
    *map = larger;
    return true;
}

void map_put(Map *map, uint64_t key, int32_t value) {
    Slot *slot = map_slot(map, key);
    if (!slot->used) map->count++;
    *slot = (Slot){key, value, true};
}

/* The target's mean next-token probabilities after each short context. */
#include <stdlib.h>
#include <string.h>

#include "drafting.h"

enum { TOKEN_BITS = 21, MAX_COUNT = 16 };
static const double MIN_UNCLAIMED = 0.15;

/* Round a number from 0 to 1 to the nearest float16, with ties to even. */
static uint16_t to_half(double value) {
    if (value < 0x1p-14) return (uint16_t)rint(value * 0x1p24);
    int exponent;
    double fraction = frexp(value, &exponent);
    return (uint16_t)((exponent + 13) * 1024 + (int)rint(fraction * 2048));
}

/* Widen a float16 that is finite and not negative. */
static double from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    if (!exponent) return fraction * 0x1p-24;
    return (double)((int64_t)(1024 + fraction) << exponent) * 0x1p-25;
}

static uint64_t key_of(const Context *context, int order) {
    uint64_t key = 0;
    for (int i = context->length - order; i < context->length; i++)
        key = key << TOKEN_BITS | ((uint64_t)context->tokens[i] + 1);
    return key;
}

static int longest_order(const Context *context) {
    return context->length < TABLE_ORDER ? context->length : TABLE_ORDER;
}

static Record *find(const Generation *generation, uint64_t key) {
    const int32_t *at = map_find(&generation->by_key, key);
    return at ? &generation->records.items[*at] : NULL;
}

static const Entry *read_entry(const TokenTable *table, uint64_t key) {
    const Record *record = find(&table->newer, key);
    if (!record) record = find(&table->older, key);
    return record ? &record->entry : NULL;
}

static void free_generation(Generation *generation) {
    free(generation->records.items);
    free(generation->by_key.slots);
}

bool table_write(TokenTable *table, uint64_t key, const Entry *entry) {
    Generation *newer = &table->newer;
    Record *record = find(newer, key);
    if (record) {
        record->entry = *entry;
        return true;
    }
    if (newer->live == table->generation_entries) {
        free_generation(&table->older);
        table->older = *newer;
        *newer = (Generation){0};
    }
    if (!RESERVE(newer->records, 1) || !map_reserve(&newer->by_key, 1)) return false;
    if ((record = find(&table->older, key))) {
        record->superseded = true;
        table->older.live--;
    }
    map_put(&newer->by_key, key, newer->records.count);
    newer->records.items[newer->records.count++] = (Record){key, *entry, false};
    newer->live++;
    return true;
}

/* Average a distribution into an entry, which may be NULL. */
static Entry averaged(const Entry *old, const TokenProb *probs, int prob_count) {
    Entry entry = {.count = 1};
    if (old) entry.count = old->count < MAX_COUNT ? old->count + 1 : MAX_COUNT;
    TokenProb mean[2 * TOP_TOKENS];
    int count = 0;
    for (int i = 0; old && i < TOP_TOKENS; i++)
        if (old->probs[i]) mean[count++] = (TokenProb){old->tokens[i], from_half(old->probs[i]) * (1 - 1.0 / entry.count)};
    for (int i = 0; i < prob_count; i++) count = accumulate(mean, count, probs[i].token, probs[i].prob / entry.count);

    for (int i = 1; i < count; i++) { /* a stable sort, with the likeliest last */
        TokenProb moving = mean[i];
        int at = i;
        for (; at > 0 && mean[at - 1].prob > moving.prob; at--) mean[at] = mean[at - 1];
        mean[at] = moving;
    }
    int dropped = count > TOP_TOKENS ? count - TOP_TOKENS : 0;
    for (int i = dropped; i < count; i++) {
        entry.tokens[i - dropped] = mean[i].token;
        entry.probs[i - dropped] = to_half(mean[i].prob);
    }
    return entry;
}

bool table_add(TokenTable *table, const Context *context, const TokenProb *probs, int count) {
    for (int order = longest_order(context); order > 0; order--) {
        uint64_t key = key_of(context, order);
        Entry entry = averaged(read_entry(table, key), probs, count);
        if (!table_write(table, key, &entry)) return false;
    }
    return true;
}

int table_lookup(const TokenTable *table, const Context *context, TokenProb *out, int32_t *grade) {
    int count = 0;
    double unclaimed = 1;
    *grade = 0;
    for (int order = longest_order(context); order > 0 && unclaimed >= MIN_UNCLAIMED; order--) {
        const Entry *entry = read_entry(table, key_of(context, order));
        if (!entry || !entry->count) continue;
        if (!*grade) *grade = entry->count > 2 ? 2 * order + 1 : 2 * order;
        double share = unclaimed * entry->count / (entry->count + 0.5);
        for (int i = 0; i < TOP_TOKENS; i++)
            if (entry->probs[i]) count = accumulate(out, count, entry->tokens[i], share * from_half(entry->probs[i]));
        unclaimed -= share;
    }
    return count;
}

int table_propose(const TokenTable *table, const Context *context, Noise noise, int width,
                  TokenProb *out, int32_t *grade) {
    int count = table_lookup(table, context, out, grade);
    if (count <= width) return count;
    double scores[TABLE_TOKENS];
    for (int i = 0; i < count; i++)
        scores[i] = noise.temperature ? log(out[i].prob) + gumbel(noise, out[i].token) * noise.temperature : out[i].prob;
    move_best_first(out, scores, count, width);
    return width;
}

size_t table_bytes(const TokenTable *table) {
    size_t slots = table->older.by_key.capacity + table->newer.by_key.capacity;
    return VECTOR_BYTES(table->older.records) + VECTOR_BYTES(table->newer.records) + slots * sizeof(Slot);
}

void table_free(TokenTable *table) {
    free_generation(&table->older);
    free_generation(&table->newer);
}

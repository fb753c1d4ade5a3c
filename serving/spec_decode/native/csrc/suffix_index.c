/* Counts the tokens that followed each n-gram of a text, and proposes from the counts. */
#include <stdlib.h>
#include <string.h>

#include "drafting.h"

static const int ORDERS[SUFFIX_ORDERS] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32};
static const double MIN_UNCLAIMED = 0.04;
enum { SHORT_LIST = 2 }; /* most lists stay this short; the others move once, to room for all */

/* Extend the hash of the `from` tokens before `end` to that of the `to` tokens before it. */
static uint64_t extend_hash(uint64_t hash, const int32_t *end, int from, int to) {
    for (int back = from + 1; back <= to; back++) {
        hash = (hash + (uint64_t)end[-back] + 1) * NOISE_STEP;
        hash ^= hash >> 32;
    }
    return hash;
}

/* Add an empty list, and return its place. There must be room for it. */
static int32_t new_list(SuffixIndex *index, int capacity) {
    int32_t at = index->lists.count;
    index->lists.count += 1 + capacity;
    index->lists.items[at] = (Successor){0, 0};
    return at;
}

/* Count a token in the list that a context's entry points at. */
static void count_successor(SuffixIndex *index, int32_t *entry, int32_t token) {
    Successor *list = &index->lists.items[~*entry];
    int length = list->count, rarest = 1;
    for (int i = 1; i <= length; i++) {
        if (list[i].token == token) {
            if (list[i].count < INT32_MAX) list[i].count++;
            return;
        }
        if (list[i].count < list[rarest].count) rarest = i;
    }
    if (length == MAX_SUCCESSORS) {
        memmove(list + rarest, list + rarest + 1, (length - rarest) * sizeof *list);
        length--;
    } else if (length == SHORT_LIST) {
        *entry = ~new_list(index, MAX_SUCCESSORS);
        list = memcpy(&index->lists.items[~*entry], list, (1 + length) * sizeof *list);
    }
    list[length + 1] = (Successor){token, 1};
    list->count = length + 1;
}

/* Count the token at a position as a successor of each n-gram before it. */
static void count_position(SuffixIndex *index, int32_t position) {
    const int32_t *text = index->text.items;
    uint64_t key = 0;
    for (int level = 0; level < SUFFIX_ORDERS && ORDERS[level] <= position; level++) {
        key = extend_hash(key, text + position, level ? ORDERS[level - 1] : 0, ORDERS[level]);
        int32_t *entry = map_find(&index->contexts, key);
        if (!entry) {
            map_put(&index->contexts, key, position);
            return;
        }
        if (*entry >= 0) { /* it recurs, so its first occurrence moves one order up */
            int32_t first = *entry;
            if (level + 1 < SUFFIX_ORDERS && ORDERS[level + 1] <= first)
                map_put(&index->contexts, extend_hash(key, text + first, ORDERS[level], ORDERS[level + 1]), first);
            *entry = ~new_list(index, SHORT_LIST);
            count_successor(index, entry, text[first]);
        }
        count_successor(index, entry, text[position]);
    }
}

bool suffix_append(SuffixIndex *index, int32_t token, bool counted) {
    if (!RESERVE(index->text, 1) || !map_reserve(&index->contexts, SUFFIX_ORDERS + 1) ||
        !RESERVE(index->lists, SUFFIX_ORDERS * (1 + MAX_SUCCESSORS)))
        return false;
    index->text.items[index->text.count++] = token;
    if (counted) count_position(index, index->text.count - 1);
    return true;
}

/* Return the longest order, from `level` on, at which the text before a position matches. */
static int match_length(const SuffixIndex *index, int32_t position, const Context *context, int level) {
    const int32_t *text = index->text.items + position, *end = context->tokens + context->length;
    int same = 0;
    while (same < position && same < context->length && text[-1 - same] == end[-1 - same]) same++;
    if (same == position && same == context->length) same = CONTEXT; /* both texts start there */
    while (level + 1 < SUFFIX_ORDERS && ORDERS[level + 1] <= same) level++;
    return ORDERS[level];
}

int suffix_matches(const SuffixIndex *index, const Context *context, Match *matches) {
    const int32_t *end = context->tokens + context->length;
    uint64_t key = 0;
    int level = 0;
    for (; level < SUFFIX_ORDERS && ORDERS[level] <= context->length; level++) {
        key = extend_hash(key, end, level ? ORDERS[level - 1] : 0, ORDERS[level]);
        const int32_t *entry = map_find(&index->contexts, key);
        if (!entry) break;
        Match *match = &matches[level];
        if (*entry >= 0) {
            match->length = match_length(index, *entry, context, level);
            match->successor_count = 1;
            match->successors[0] = (Successor){index->text.items[*entry], 1};
            return level + 1;
        }
        const Successor *list = &index->lists.items[~*entry];
        match->length = ORDERS[level];
        match->successor_count = list->count;
        memcpy(match->successors, list + 1, list->count * sizeof *list);
    }
    return level;
}

static int64_t occurrences(const Match *match) {
    int64_t total = 0;
    for (int i = 0; i < match->successor_count; i++) total += match->successors[i].count;
    return total;
}

int suffix_propose(const SuffixIndex *const *indexes, int index_count, const Context *context,
                   TokenProb *out, int32_t *grade) {
    enum { MAX_MATCHES = MAX_INDEXES * SUFFIX_ORDERS };
    Match matches[MAX_MATCHES];
    int match_count = 0;
    for (int i = 0; i < index_count; i++) match_count += suffix_matches(indexes[i], context, matches + match_count);
    if (match_count < 1) return 0;

    const Match *longest_first[MAX_MATCHES];
    for (int i = 0; i < match_count; i++) {
        int at = i;
        for (; at > 0 && longest_first[at - 1]->length < matches[i].length; at--)
            longest_first[at] = longest_first[at - 1];
        longest_first[at] = &matches[i];
    }

    TokenProb probs[MAX_MATCHES * MAX_SUCCESSORS];
    int count = 0;
    double unclaimed = 1;
    for (int i = 0; i < match_count && unclaimed >= MIN_UNCLAIMED; i++) {
        const Match *match = longest_first[i];
        double escape_count = match->successor_count * (0.3 + 3.0 / match->length);
        double per_count = unclaimed / (occurrences(match) + escape_count);
        for (int j = 0; j < match->successor_count; j++) {
            double prob = per_count * match->successors[j].count;
            count = accumulate(probs, count, match->successors[j].token, prob);
            unclaimed -= prob;
        }
    }
    int bit_length = 32 - __builtin_clz(longest_first[0]->length);
    *grade = 2 * bit_length + (occurrences(longest_first[0]) > 1 ? 1 : 0);

    double scores[MAX_MATCHES * MAX_SUCCESSORS];
    for (int i = 0; i < count; i++) scores[i] = probs[i].prob;
    int wanted = count < SUFFIX_TOKENS ? count : SUFFIX_TOKENS;
    move_best_first(probs, scores, count, wanted);
    memcpy(out, probs, wanted * sizeof *out);
    return wanted;
}

size_t suffix_bytes(const SuffixIndex *index) {
    return VECTOR_BYTES(index->text) + VECTOR_BYTES(index->lists) + index->contexts.capacity * sizeof(Slot);
}

void suffix_free(SuffixIndex *index) {
    free(index->text.items);
    free(index->contexts.slots);
    free(index->lists.items);
}

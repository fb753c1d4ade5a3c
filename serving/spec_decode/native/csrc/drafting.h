/* The training-free proposers, the calibrator and the merged policy, with no Python in them.
 *
 * Each part follows the Python file that its section names, where the algorithm is explained. It
 * does the same arithmetic in the same order, and breaks ties alike, so the results are equal bit
 * for bit. A function that returns false, or a negative index, has run out of memory. */
#pragma once
#include <math.h>

#include "containers.h"

enum { CONTEXT = 32, TOP_TOKENS = 8 };

/* The last tokens of a text. */
typedef struct {
    int32_t tokens[CONTEXT];
    int length;
} Context;

typedef struct {
    int32_t token;
    double prob;
} TokenProb;

typedef VECTOR(TokenProb) TokenProbs;

/* Add to a token's probability, or append the token. Return the new count. */
static inline int accumulate(TokenProb *probs, int count, int32_t token, double prob) {
    for (int i = 0; i < count; i++)
        if (probs[i].token == token) {
            probs[i].prob += prob;
            return count;
        }
    probs[count] = (TokenProb){token, prob};
    return count + 1;
}

/* Move the `wanted` with the highest scores to the front, in order. Ties keep their order. */
static inline void move_best_first(TokenProb *probs, double *scores, int count, int wanted) {
    for (int place = 0; place < wanted; place++) {
        int best = place;
        for (int i = place + 1; i < count; i++)
            if (scores[i] > scores[best]) best = i;
        TokenProb chosen = probs[best];
        for (int i = best; i > place; i--) {
            probs[i] = probs[i - 1];
            scores[i] = scores[i - 1];
        }
        probs[place] = chosen;
    }
}

/* ---- serving/core/noise.py ---- */

#define NOISE_STEP 0x9E3779B97F4A7C15u

typedef struct {
    double temperature; /* 0: there is no noise */
    uint64_t key;
} Noise;

static inline Noise noise_at(double temperature, uint64_t seed_key, int64_t position) {
    return (Noise){temperature, mix(seed_key + ((uint64_t)position + 1) * NOISE_STEP)};
}

static inline double gumbel(Noise noise, int32_t token) {
    uint64_t bits = mix(noise.key + (uint64_t)token * NOISE_STEP) >> 12;
    return -log(-log(((double)bits + 0.5) * 0x1p-52));
}

/* ---- proposers/suffix_index.py, and `lookup` in proposers/suffix.py ---- */

enum { SUFFIX_ORDERS = 10, MAX_SUCCESSORS = 12, SUFFIX_TOKENS = 3, MAX_INDEXES = 2 };

typedef struct {
    int32_t token, count;
} Successor;

typedef struct {
    VECTOR(int32_t) text;
    /* By a context's hash: the position of its only successor, or ~i for the list at lists[i]. */
    Map contexts;
    /* Each list is one item whose `count` is its length, and then the successors, oldest first. */
    VECTOR(Successor) lists;
} SuffixIndex;

typedef struct {
    int length, successor_count;
    Successor successors[MAX_SUCCESSORS];
} Match;

bool suffix_append(SuffixIndex *index, int32_t token, bool counted);
/* Write at most SUFFIX_ORDERS matches, the shortest first, and return how many. */
int suffix_matches(const SuffixIndex *index, const Context *context, Match *matches);
/* Write at most SUFFIX_TOKENS tokens, and return how many. */
int suffix_propose(const SuffixIndex *const *indexes, int index_count, const Context *context,
                   TokenProb *out, int32_t *grade);
size_t suffix_bytes(const SuffixIndex *index);
void suffix_free(SuffixIndex *index);

/* ---- proposers/token_table.py ---- */

enum { TABLE_ORDER = 3, TABLE_TOKENS = TABLE_ORDER * TOP_TOKENS };

/* An entry as it is saved. */
typedef struct __attribute__((packed)) {
    uint16_t count;
    int32_t tokens[TOP_TOKENS];
    uint16_t probs[TOP_TOKENS]; /* float16; 0 marks padding */
} Entry;
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "saved entries are little-endian");

typedef struct {
    uint64_t key;
    Entry entry;
    bool superseded; /* by an entry in the newer generation */
} Record;

typedef struct {
    VECTOR(Record) records; /* the oldest first */
    Map by_key;
    size_t live; /* records that are not superseded */
} Generation;

typedef struct {
    Generation older, newer;
    size_t generation_entries;
} TokenTable;

bool table_write(TokenTable *table, uint64_t key, const Entry *entry);
/* `count` is at most TOP_TOKENS. */
bool table_add(TokenTable *table, const Context *context, const TokenProb *probs, int count);
/* Write at most TABLE_TOKENS tokens, and return how many. */
int table_lookup(const TokenTable *table, const Context *context, TokenProb *out, int32_t *grade);
/* The same, cut to the `width` tokens that the noise favours. */
int table_propose(const TokenTable *table, const Context *context, Noise noise, int width,
                  TokenProb *out, int32_t *grade);
size_t table_bytes(const TokenTable *table);
void table_free(TokenTable *table);

/* ---- calibration.py ---- */

/* The two strings are indices into the calibrator's names. */
typedef struct {
    uint16_t answered, described;
    int32_t value;
} Feature;

typedef struct {
    Feature feature;
    double weight, squared_gradients;
} Weight;

typedef struct {
    VECTOR(char *) names;
    VECTOR(Weight) weights; /* in the order in which they were first set */
    Map by_feature;
} Calibrator;

/* One proposer's proposal after one node. */
typedef struct {
    bool given;
    int32_t first, count; /* of a shared array of TokenProb */
    int32_t grade, votes;
} Answer;

/* The names in the features that describe one proposer's answers. */
typedef struct {
    uint16_t prob, grade;
} FeatureNames;

/* All the proposals after one node. */
typedef struct {
    const Answer *answers; /* one for each proposer */
    const FeatureNames *names;
    int proposers;
    const TokenProb *probs;
    uint16_t answered, noise_name;
    Noise noise;
} Proposals;

typedef struct {
    int32_t token;
    int32_t source; /* the proposer that gives it the highest probability, or -1 */
    int32_t first_feature, feature_count;
    double prob;
} Candidate;

typedef struct {
    VECTOR(Candidate) candidates;
    VECTOR(Feature) features;
} Scored;

/* Return a name's index, having added it if it is new. */
int calibrator_name(Calibrator *calibrator, const char *name);
/* Return a feature's weight, having added it if it is new, or NULL if memory has run out. */
Weight *calibrator_weight(Calibrator *calibrator, Feature feature);
/* Append a candidate for each proposed token, in the order of their ids. */
bool calibrator_score(const Calibrator *calibrator, const Proposals *proposals, Scored *scored);
bool calibrator_observe(Calibrator *calibrator, const Scored *scored, int first, int count, int32_t token);
size_t calibrator_bytes(const Calibrator *calibrator);
void calibrator_free(Calibrator *calibrator);

/* ---- merged_policy.py, `cut` in policy.py, and `Tree.keep` in serving/core/tree.py ---- */

enum { MAX_PROPOSERS = 32, MAX_ROWS = 4096 };

/* Where one proposer looks for one sequence. Empty for a proposer in Python. */
typedef struct {
    const SuffixIndex *indexes[MAX_INDEXES];
    int index_count;
    const TokenTable *table;
} Source;

typedef struct {
    Context context;
    int64_t length, remaining, computed; /* as in SequenceState */
    double temperature;
    uint64_t seed_key;
    int best_count; /* of its nodes in `Forest.best` */
    int row_count;  /* of those in `Forest.rows` */
} Tree;

typedef struct {
    int32_t tree, parent, token, depth, source;
    int32_t row;                              /* in its tree's part of the pass */
    int32_t answers;                          /* the first of them, or -1 if it was not asked about */
    int32_t first_candidate, candidate_count; /* for the token after it */
    int32_t first_child, child_count;
    uint64_t key;                             /* a hash of its tree and branch */
    double weight;
} Node;

/* One step's draft trees, for a whole batch. Node i is the root of tree i. */
typedef struct {
    Calibrator *calibrator;
    int proposers; /* the last is the grammar */
    FeatureNames names[MAX_PROPOSERS];
    uint16_t noise_name;
    Map answered_names; /* by the set of proposers that answered, and whether there is noise */
    int max_nodes;      /* below the root, in one tree */
    int table_width;
    double floor;

    int tree_count, depth;
    Tree *trees;
    Source *sources; /* [tree][proposer] */
    int32_t *best;   /* [tree][max_nodes]: its likeliest nodes, in order */
    int32_t *rows;   /* [tree][max_nodes]: those in the pass, depth first */
    VECTOR(Node) nodes;
    VECTOR(int32_t) frontier; /* the nodes of this depth that are being asked about */
    VECTOR(int32_t) asked;    /* those of all depths, in order */
    VECTOR(Answer) answers;
    TokenProbs probs;
    Scored scored;

    /* The staged proposers' answers, which outlast a new start. */
    Map remembered; /* by node and proposer: an index into `staged_answers` */
    VECTOR(Answer) staged_answers;
    TokenProbs staged_probs;
} Forest;

/* `StepPrice` in cost_model.py. */
typedef struct {
    const double *rows, *seconds;
    int points;
    double undrafted_rows, fixed, per_pair;
} StepPrice;

/* Allocate the trees and their sources, for the caller to fill in before `forest_start`. */
bool forest_allocate(Forest *forest, const char *const *proposer_names);
/* Drop any nodes, make the roots the frontier, and ask the sources about them. */
bool forest_start(Forest *forest);
static inline uint64_t root_key(int tree) { return mix((uint64_t)tree + NOISE_STEP); }
static inline uint64_t child_key(uint64_t parent, int32_t token) { return mix(parent + NOISE_STEP * ((uint64_t)token + 1)); }
/* Keep an answer, whose tokens are in `staged_probs`, for the node with this key. */
bool forest_remember(Forest *forest, uint64_t key, int proposer, Answer answer);
/* Keep every answer that a proposer has given since the last start. */
bool forest_remember_offers(Forest *forest, int proposer);
/* Return what `forest_remember` has kept, or NULL. */
const Answer *forest_recall(const Forest *forest, const Node *node, int proposer);
/* Add the frontier's children, choose the next frontier, and ask the sources about it. */
bool forest_expand(Forest *forest);
/* Returns the highest calibrated probability after a node, by the answers of the proposers
 * in a bit mask, or -1 if memory has run out. */
double forest_confidence(Forest *forest, int32_t node, uint32_t proposers);
/* Shorten each tree's best nodes to those that give the most expected tokens a second. */
bool forest_cut(Forest *forest, double sure_tokens, const StepPrice *price);
void forest_lay_out(Forest *forest);
/* Teach the calibrator the token that followed a node. Then move to that child, or to -1. */
bool forest_observe(Forest *forest, int32_t *node, int32_t token);
void forest_free(Forest *forest);

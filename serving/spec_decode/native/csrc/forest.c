/* Grows a batch's draft trees one depth at a time, cuts them, and lays them out as rows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "drafting.h"

static const double EXPANSION_MARGIN = 1.1;

static int32_t *best_of(const Forest *forest, int tree) { return forest->best + (size_t)tree * forest->max_nodes; }

static int grade_name(Calibrator *calibrator, const char *proposer) {
    char *name = malloc(strlen(proposer) + sizeof " grade");
    if (!name) return -1;
    sprintf(name, "%s grade", proposer);
    int index = calibrator_name(calibrator, name);
    free(name);
    return index;
}

bool forest_allocate(Forest *forest, const char *const *proposer_names) {
    for (int proposer = 0; proposer < forest->proposers; proposer++) {
        int prob = calibrator_name(forest->calibrator, proposer_names[proposer]);
        int grade = grade_name(forest->calibrator, proposer_names[proposer]);
        if (prob < 0 || grade < 0) return false;
        forest->names[proposer] = (FeatureNames){prob, grade};
    }
    int noise_name = calibrator_name(forest->calibrator, "noise");
    forest->noise_name = noise_name;
    size_t trees = forest->tree_count; /* each size has one more, as calloc may refuse 0 */
    forest->trees = calloc(trees + 1, sizeof(Tree));
    forest->sources = calloc(trees * forest->proposers + 1, sizeof(Source));
    forest->best = calloc(trees * forest->max_nodes + 1, sizeof(int32_t));
    forest->rows = calloc(trees * forest->max_nodes + 1, sizeof(int32_t));
    return noise_name >= 0 && forest->trees && forest->sources && forest->best && forest->rows;
}

static Context context_of(const Forest *forest, const Node *node) {
    const Context *root = &forest->trees[node->tree].context;
    Context context;
    context.length = root->length + node->depth < CONTEXT ? root->length + node->depth : CONTEXT;
    int missing = context.length;
    for (; node->depth > 0 && missing > 0; node = &forest->nodes.items[node->parent])
        context.tokens[--missing] = node->token;
    memcpy(context.tokens, root->tokens + root->length - missing, missing * sizeof(int32_t));
    return context;
}

static Noise noise_after(const Forest *forest, const Node *node) {
    const Tree *tree = &forest->trees[node->tree];
    return noise_at(tree->temperature, tree->seed_key, (uint64_t)tree->length + node->depth);
}

bool forest_remember(Forest *forest, uint64_t key, int proposer, Answer answer) {
    if (!RESERVE(forest->staged_answers, 1) || !map_reserve(&forest->remembered, 1)) return false;
    map_put(&forest->remembered, key + proposer, forest->staged_answers.count);
    forest->staged_answers.items[forest->staged_answers.count++] = answer;
    return true;
}

bool forest_remember_offers(Forest *forest, int proposer) {
    for (size_t i = 0; i < forest->asked.count; i++) {
        const Node *node = &forest->nodes.items[forest->asked.items[i]];
        Answer answer = forest->answers.items[node->answers + proposer];
        if (!answer.given) continue;
        if (!RESERVE(forest->staged_probs, answer.count)) return false;
        for (int j = 0; j < answer.count; j++)
            forest->staged_probs.items[forest->staged_probs.count++] = forest->probs.items[answer.first + j];
        answer.first = forest->staged_probs.count - answer.count;
        if (!forest_remember(forest, node->key, proposer, answer)) return false;
    }
    return true;
}

const Answer *forest_recall(const Forest *forest, const Node *node, int proposer) {
    const int32_t *at = map_find(&forest->remembered, node->key + proposer);
    return at ? &forest->staged_answers.items[*at] : NULL;
}

/* Put a node on the frontier, with the answers of its tree's sources and any that are remembered. */
static bool ask_about(Forest *forest, int32_t id) {
    if (!RESERVE(forest->frontier, 1) || !RESERVE(forest->asked, 1) || !RESERVE(forest->answers, forest->proposers))
        return false;
    forest->frontier.items[forest->frontier.count++] = id;
    forest->asked.items[forest->asked.count++] = id;
    Node *node = &forest->nodes.items[id];
    node->answers = forest->answers.count;
    Context context = context_of(forest, node);
    const Source *source = forest->sources + (size_t)node->tree * forest->proposers;
    for (int proposer = 0; proposer < forest->proposers; proposer++, source++) {
        const Answer *staged = forest_recall(forest, node, proposer);
        Answer answer = staged ? *staged : (Answer){.votes = 1};
        if (!RESERVE(forest->probs, staged ? staged->count + 1 : TABLE_TOKENS)) return false;
        answer.first = forest->probs.count;
        TokenProb *out = forest->probs.items + answer.first;
        if (staged)
            for (int i = 0; i < staged->count; i++) out[i] = forest->staged_probs.items[staged->first + i];
        else if (source->table)
            answer.count = table_propose(source->table, &context, noise_after(forest, node), forest->table_width,
                                         out, &answer.grade);
        else if (source->index_count)
            answer.count = suffix_propose(source->indexes, source->index_count, &context, out, &answer.grade);
        answer.given = staged || answer.count > 0;
        forest->probs.count += answer.count;
        forest->answers.items[forest->answers.count++] = answer;
    }
    return true;
}

bool forest_start(Forest *forest) {
    forest->depth = 0;
    forest->nodes.count = forest->frontier.count = forest->asked.count = forest->answers.count = 0;
    forest->probs.count = forest->scored.candidates.count = forest->scored.features.count = 0;
    if (!RESERVE(forest->nodes, forest->tree_count)) return false;
    for (int tree = 0; tree < forest->tree_count; tree++) {
        forest->trees[tree].best_count = forest->trees[tree].row_count = 0;
        const Context *context = &forest->trees[tree].context;
        forest->nodes.items[forest->nodes.count++] = (Node){
            .tree = tree, .parent = -1, .token = context->tokens[context->length - 1], .source = -1,
            .key = root_key(tree), .weight = 1};
        if (!ask_about(forest, tree)) return false;
    }
    return true;
}

/* Return the calibrator's name for a set of proposers: theirs joined by "+", and "~" for noise. */
static int answered_name(Forest *forest, const Answer *answers, bool has_noise) {
    uint64_t set = has_noise ? 1 : 0;
    for (int proposer = 0; proposer < forest->proposers; proposer++)
        if (answers[proposer].given) set |= (uint64_t)2 << proposer;
    const int32_t *known = map_find(&forest->answered_names, set);
    if (known) return *known;

    char **names = forest->calibrator->names.items;
    size_t size = sizeof "~";
    for (int proposer = 0; proposer < forest->proposers; proposer++)
        size += strlen(names[forest->names[proposer].prob]) + 1;
    char *name = calloc(size, 1);
    if (!name) return -1;
    const char *separator = "";
    for (int proposer = 0; proposer < forest->proposers; proposer++)
        if (answers[proposer].given) {
            strcat(strcat(name, separator), names[forest->names[proposer].prob]);
            separator = "+";
        }
    if (has_noise) strcat(name, "~");
    int index = calibrator_name(forest->calibrator, name);
    free(name);
    if (index < 0 || !map_reserve(&forest->answered_names, 1)) return -1;
    map_put(&forest->answered_names, set, index);
    return index;
}

/* Place a new node among its tree's best. It is no shallower than any, so it loses ties. */
static void rank_node(Forest *forest, int32_t id) {
    const Node *nodes = forest->nodes.items;
    Tree *tree = &forest->trees[nodes[id].tree];
    int32_t *best = best_of(forest, nodes[id].tree);
    int at = tree->best_count;
    while (at > 0 && nodes[best[at - 1]].weight < nodes[id].weight) at--;
    if (at == forest->max_nodes) return;
    if (tree->best_count < forest->max_nodes) tree->best_count++;
    memmove(best + at + 1, best + at, (tree->best_count - 1 - at) * sizeof *best);
    best[at] = id;
}

/* Append the candidates that these answers give after a node to those that are scored. */
static bool score_answers(Forest *forest, const Node *node, const Answer *answers) {
    Proposals proposals = {
        .answers = answers,
        .names = forest->names,
        .proposers = forest->proposers,
        .probs = forest->probs.items,
        .noise_name = forest->noise_name,
        .noise = noise_after(forest, node),
    };
    int answered = answered_name(forest, proposals.answers, proposals.noise.temperature != 0);
    proposals.answered = answered;
    return answered >= 0 && calibrator_score(forest->calibrator, &proposals, &forest->scored);
}

double forest_confidence(Forest *forest, int32_t id, uint32_t proposers) {
    const Node *node = &forest->nodes.items[id];
    Answer answers[MAX_PROPOSERS] = {0};
    for (int proposer = 0; proposer < forest->proposers; proposer++)
        if (proposers >> proposer & 1) answers[proposer] = forest->answers.items[node->answers + proposer];
    Scored *scored = &forest->scored;
    size_t candidates = scored->candidates.count, features = scored->features.count;
    if (!score_answers(forest, node, answers)) return -1;
    double highest = 0;
    for (size_t i = candidates; i < scored->candidates.count; i++) highest = fmax(highest, scored->candidates.items[i].prob);
    scored->candidates.count = candidates;
    scored->features.count = features;
    return highest;
}

/* Score the tokens proposed after a node, and add those that would weigh at least the floor. */
static bool add_children(Forest *forest, int32_t id) {
    Node node = forest->nodes.items[id]; /* a copy, since the nodes may move */
    node.first_candidate = forest->scored.candidates.count;
    if (!score_answers(forest, &node, forest->answers.items + node.answers)) return false;
    node.candidate_count = forest->scored.candidates.count - node.first_candidate;

    if (!RESERVE(forest->nodes, node.candidate_count)) return false;
    node.first_child = forest->nodes.count;
    for (int i = 0; i < node.candidate_count; i++) {
        const Candidate *candidate = &forest->scored.candidates.items[node.first_candidate + i];
        double weight = node.weight * candidate->prob;
        if (!(weight >= forest->floor)) continue;
        forest->nodes.items[forest->nodes.count++] = (Node){
            .tree = node.tree, .parent = id, .token = candidate->token, .depth = node.depth + 1,
            .source = candidate->source, .answers = -1, .key = child_key(node.key, candidate->token), .weight = weight};
        rank_node(forest, forest->nodes.count - 1);
    }
    node.child_count = forest->nodes.count - node.first_child;
    forest->nodes.items[id] = node;
    return true;
}

bool forest_expand(Forest *forest) {
    for (size_t i = 0; i < forest->frontier.count; i++)
        if (!add_children(forest, forest->frontier.items[i])) return false;
    forest->frontier.count = 0;
    forest->depth++;
    const Node *nodes = forest->nodes.items;
    for (int index = 0; index < forest->tree_count; index++) {
        const Tree *tree = &forest->trees[index];
        if (!tree->best_count || forest->depth + 1 >= tree->remaining) continue;
        const int32_t *best = best_of(forest, index);
        double least = tree->best_count == forest->max_nodes ? nodes[best[tree->best_count - 1]].weight : forest->floor;
        for (int i = 0; i < tree->best_count; i++) {
            const Node *node = &nodes[best[i]];
            if (node->depth == forest->depth && node->weight > least * EXPANSION_MARGIN && !ask_about(forest, best[i]))
                return false;
        }
    }
    return true;
}

static double step_seconds(const StepPrice *price, double draft_rows, double pairs) {
    double rows = price->undrafted_rows + draft_rows, seconds;
    int below = 0;
    while (below + 1 < price->points && price->rows[below + 1] <= rows) below++;
    if (below + 1 == price->points) {
        seconds = price->seconds[below] * (rows / price->rows[below]);
    } else {
        double fraction = (rows - price->rows[below]) / (price->rows[below + 1] - price->rows[below]);
        seconds = price->seconds[below] * (1 - fraction) + price->seconds[below + 1] * fraction;
    }
    return price->fixed + seconds + pairs * price->per_pair;
}

typedef struct {
    double weight;
    int32_t depth, tree, place;
} Ranked;

static int compare_ranks(const void *first, const void *second) {
    const Ranked *a = first, *b = second;
    if (a->weight != b->weight) return a->weight > b->weight ? -1 : 1;
    if (a->depth != b->depth) return a->depth - b->depth;
    return a->tree != b->tree ? a->tree - b->tree : a->place - b->place;
}

bool forest_cut(Forest *forest, double sure_tokens, const StepPrice *price) {
    Ranked *ranked = malloc((forest->nodes.count + 1) * sizeof *ranked);
    if (!ranked) return false;
    size_t count = 0;
    for (int tree = 0; tree < forest->tree_count; tree++) {
        for (int place = 0; place < forest->trees[tree].best_count; place++) {
            const Node *node = &forest->nodes.items[best_of(forest, tree)[place]];
            ranked[count++] = (Ranked){node->weight, node->depth, tree, place};
        }
        forest->trees[tree].best_count = 0;
    }
    qsort(ranked, count, sizeof *ranked, compare_ranks);

    double expected_tokens = sure_tokens, pairs = 0, best_goodput = sure_tokens / step_seconds(price, 0, 0);
    size_t best_count = 0;
    for (size_t i = 0; i < count; i++) {
        expected_tokens += ranked[i].weight;
        pairs += forest->trees[ranked[i].tree].computed;
        double goodput = expected_tokens / step_seconds(price, i + 1, pairs);
        if (goodput > best_goodput) {
            best_goodput = goodput;
            best_count = i + 1;
        }
    }
    for (size_t i = 0; i < best_count; i++) forest->trees[ranked[i].tree].best_count++;
    free(ranked);
    return true;
}

/* Give rows to the best nodes below one, depth first and the likeliest first. */
static void lay_out_below(Forest *forest, int32_t parent) {
    Node *nodes = forest->nodes.items;
    int index = nodes[parent].tree;
    Tree *tree = &forest->trees[index];
    const int32_t *best = best_of(forest, index);
    for (int start = 0, end; start < tree->best_count; start = end) {
        end = start + 1;
        while (end < tree->best_count && nodes[best[end]].weight == nodes[best[start]].weight) end++;
        for (int place = end - 1; place >= start; place--) { /* of equal weights, the last goes first */
            if (nodes[best[place]].parent != parent) continue;
            forest->rows[(size_t)index * forest->max_nodes + tree->row_count] = best[place];
            nodes[best[place]].row = ++tree->row_count;
            if (nodes[best[place]].child_count) lay_out_below(forest, best[place]);
        }
    }
}

void forest_lay_out(Forest *forest) {
    for (int tree = 0; tree < forest->tree_count; tree++) {
        forest->trees[tree].row_count = 0;
        lay_out_below(forest, tree);
    }
}

bool forest_observe(Forest *forest, int32_t *id, int32_t token) {
    const Node *node = &forest->nodes.items[*id];
    *id = -1;
    for (int child = node->first_child; child < node->first_child + node->child_count; child++)
        if (forest->nodes.items[child].token == token) *id = child;
    return calibrator_observe(forest->calibrator, &forest->scored, node->first_candidate, node->candidate_count, token);
}

void forest_free(Forest *forest) {
    free(forest->answered_names.slots);
    free(forest->trees);
    free(forest->sources);
    free(forest->best);
    free(forest->rows);
    free(forest->nodes.items);
    free(forest->frontier.items);
    free(forest->asked.items);
    free(forest->remembered.slots);
    free(forest->staged_answers.items);
    free(forest->staged_probs.items);
    free(forest->answers.items);
    free(forest->probs.items);
    free(forest->scored.candidates.items);
    free(forest->scored.features.items);
}

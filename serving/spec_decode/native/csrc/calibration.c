/* An online softmax regression that turns several proposals into one set of probabilities. */
#include <stdlib.h>
#include <string.h>

#include "drafting.h"

static const double LEARNING_RATE = 0.25, GRADIENT_DECAY = 0.9995, MEAN_NOISE = 0.58, MIN_OTHER_PROB = 0.005;
enum { NOT_PROPOSED = -9 };

int calibrator_name(Calibrator *calibrator, const char *name) {
    for (size_t i = 0; i < calibrator->names.count; i++)
        if (!strcmp(calibrator->names.items[i], name)) return i;
    if (calibrator->names.count > UINT16_MAX || !RESERVE(calibrator->names, 1)) return -1;
    char *copy = strdup(name);
    if (!copy) return -1;
    calibrator->names.items[calibrator->names.count] = copy;
    return calibrator->names.count++;
}

static uint64_t key_of(Feature feature) {
    return (uint64_t)feature.answered << 48 | (uint64_t)feature.described << 32 | (uint32_t)feature.value;
}

static Weight *find(const Calibrator *calibrator, Feature feature) {
    const int32_t *at = map_find(&calibrator->by_feature, key_of(feature));
    return at ? &calibrator->weights.items[*at] : NULL;
}

Weight *calibrator_weight(Calibrator *calibrator, Feature feature) {
    Weight *weight = find(calibrator, feature);
    if (weight) return weight;
    if (!RESERVE(calibrator->weights, 1) || !map_reserve(&calibrator->by_feature, 1)) return NULL;
    map_put(&calibrator->by_feature, key_of(feature), calibrator->weights.count);
    weight = &calibrator->weights.items[calibrator->weights.count++];
    *weight = (Weight){feature, .weight = 0, .squared_gradients = 1};
    return weight;
}

/* Round a probability's log-odds to a whole number from -4 to 4. */
static int32_t bucket(double prob) {
    if (prob == 0) return NOT_PROPOSED;
    return (int32_t)fmin(fmax(rint(log(prob / (1.001 - prob))), -4), 4);
}

static double prob_of(const Proposals *proposals, const Answer *answer, int32_t token) {
    for (int i = answer->first; i < answer->first + answer->count; i++)
        if (proposals->probs[i].token == token) return proposals->probs[i].prob;
    return 0;
}

/* Write a candidate for each distinct token, in the order of their ids. Return how many. */
static int list_tokens(const Proposals *proposals, Candidate *candidates) {
    int count = 0;
    for (const Answer *answer = proposals->answers; answer < proposals->answers + proposals->proposers; answer++)
        for (int i = answer->first; i < answer->first + answer->count; i++) {
            int32_t token = proposals->probs[i].token;
            int at = count;
            while (at > 0 && candidates[at - 1].token > token) at--;
            if (at > 0 && candidates[at - 1].token == token) continue;
            memmove(candidates + at + 1, candidates + at, (count++ - at) * sizeof *candidates);
            candidates[at] = (Candidate){.token = token, .source = -1};
        }
    return count;
}

/* Write a candidate's features, and return the mean of the proposers' probabilities. */
static double describe(const Proposals *proposals, Candidate *candidate, Feature *features) {
    double total = 0, highest = 0, votes = 0;
    for (int proposer = 0; proposer < proposals->proposers; proposer++) {
        const Answer *answer = &proposals->answers[proposer];
        if (!answer->given) continue;
        votes += answer->votes;
        FeatureNames names = proposals->names[proposer];
        double prob = prob_of(proposals, answer, candidate->token);
        features[candidate->feature_count++] = (Feature){proposals->answered, names.prob, bucket(prob)};
        if (prob) {
            features[candidate->feature_count++] = (Feature){proposals->answered, names.grade, answer->grade};
            total += prob * answer->votes;
        }
        if (prob > highest) {
            highest = prob;
            candidate->source = proposer;
        }
    }
    return total / votes;
}

bool calibrator_score(const Calibrator *calibrator, const Proposals *proposals, Scored *scored) {
    size_t offered = 0;
    for (int proposer = 0; proposer < proposals->proposers; proposer++) offered += proposals->answers[proposer].count;
    if (!offered) return true;
    if (!RESERVE(scored->candidates, offered) || !RESERVE(scored->features, offered * (2 * proposals->proposers + 1)))
        return false;
    Candidate *candidates = scored->candidates.items + scored->candidates.count;
    int count = list_tokens(proposals, candidates);
    scored->candidates.count += count;

    double other_prob = 1, total = 0;
    for (Candidate *candidate = candidates; candidate < candidates + count; candidate++) {
        candidate->first_feature = scored->features.count;
        Feature *features = scored->features.items + candidate->first_feature;
        double mean = describe(proposals, candidate, features);
        other_prob -= mean;
        double logit = log(mean + 1e-9);
        if (proposals->noise.temperature) {
            double noise = gumbel(proposals->noise, candidate->token);
            logit += (noise - MEAN_NOISE) * fmin(proposals->noise.temperature, 1);
            features[candidate->feature_count++] =
                (Feature){proposals->answered, proposals->noise_name, (int32_t)fmin(rint(noise * 2), 12)};
        }
        scored->features.count += candidate->feature_count;
        for (int i = 0; i < candidate->feature_count; i++) {
            const Weight *weight = find(calibrator, features[i]);
            if (weight) logit += weight->weight;
        }
        candidate->prob = exp(fmin(logit, 30));
        total += candidate->prob;
    }
    total += fmax(other_prob, MIN_OTHER_PROB);
    for (int i = 0; i < count; i++) candidates[i].prob /= total;
    return true;
}

bool calibrator_observe(Calibrator *calibrator, const Scored *scored, int first, int count, int32_t token) {
    for (int i = first; i < first + count; i++) {
        const Candidate *candidate = &scored->candidates.items[i];
        double error = (candidate->token == token ? 1 : 0) - candidate->prob;
        for (int j = 0; j < candidate->feature_count; j++) {
            Weight *weight = calibrator_weight(calibrator, scored->features.items[candidate->first_feature + j]);
            if (!weight) return false;
            weight->squared_gradients = weight->squared_gradients * GRADIENT_DECAY + error * error + 1e-3;
            weight->weight += LEARNING_RATE * error / sqrt(weight->squared_gradients);
        }
    }
    return true;
}

size_t calibrator_bytes(const Calibrator *calibrator) {
    return VECTOR_BYTES(calibrator->weights) + calibrator->by_feature.capacity * sizeof(Slot);
}

void calibrator_free(Calibrator *calibrator) {
    for (size_t i = 0; i < calibrator->names.count; i++) free(calibrator->names.items[i]);
    free(calibrator->names.items);
    free(calibrator->weights.items);
    free(calibrator->by_feature.slots);
}

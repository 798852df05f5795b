#include "rpc/client/roster.h"

#include "rpc/client/client.h"
#include "rpc/totals.h"

// The longest that a frozen server holds up the statistics of the others.
#define MAX_WAIT_NS (5 * FERRY_SECOND)

typedef struct part {
    ferry_node node;
    uint64_t incarnation;
    ferry_value *stats; // The last that it gave, or NULL.
    bool has_answered;  // When it was last asked.
    char name[];
} part;

typedef struct gathering gathering;

typedef struct question {
    gathering *owner;
    uint64_t incarnation;
    char *name;
} question;

struct gathering {
    ferry_roster *roster;
    size_t open_count;
    ferry_roster_done_fn *on_done;
    void *context;
    question questions[];
};

static part *part_at(const ferry_node *node) {
    return FERRY_OWNER(node, part, node);
}

static part *find(const ferry_roster *roster, const char *name) {
    FERRY_LIST_EACH (node, &roster->parts) {
        if (strcmp(part_at(node)->name, name) == 0) {
            return part_at(node);
        }
    }
    return NULL;
}

// NULL when memory runs out.
static part *find_or_add(ferry_roster *roster, const char *name) {
    part *found = find(roster, name);
    size_t name_bytes = strlen(name) + 1;
    if (!found && (found = calloc(1, sizeof *found + name_bytes))) {
        memcpy(found->name, name, name_bytes);
        ferry_list_append(&roster->parts, &found->node);
    }
    return found;
}

// A new sum with the part's counts, and nothing that was under way there.
static ferry_value *add_counts(const ferry_value *sum, const part *self) {
    ferry_value *counts = ferry_stats_at_rest(self->stats);
    ferry_value *result = counts ? ferry_stats_add(sum, counts) : NULL;
    ferry_value_release(counts);
    return result;
}

// Without memory the totals fall, as those of one server do when it restarts.
static void retire_stats(ferry_roster *roster, part *self) {
    ferry_value *retired = self->stats ? add_counts(roster->retired, self) : NULL;
    if (retired) {
        ferry_value_release(roster->retired);
        roster->retired = retired;
    }
    ferry_value_release(self->stats);
    self->stats = NULL;
}

static void retire(ferry_roster *roster, part *self) {
    retire_stats(roster, self);
    ferry_node_unlink(&self->node);
    free(self);
}

void ferry_roster_retire(ferry_roster *roster, const char *name) {
    part *found = find(roster, name);
    if (found) {
        retire(roster, found);
    }
}

void ferry_roster_note(ferry_roster *roster, const char *name, uint64_t incarnation,
                       ferry_future *future) {
    ferry_value *answer = NULL;
    ferry_future_result(future, &answer, NULL, NULL);
    ferry_value *stats =
        ferry_value_kind(answer) == FERRY_KIND_MAP ? ferry_value_copy(answer) : NULL;
    ferry_value_release(answer);
    part *self = stats ? find_or_add(roster, name) : find(roster, name);
    if (self) {
        self->has_answered = stats != NULL;
    }
    if (!self || !stats) {
        ferry_value_release(stats);
        return;
    }
    if (self->incarnation != incarnation) {
        retire_stats(roster, self);
    }
    ferry_value_release(self->stats);
    self->stats = stats;
    self->incarnation = incarnation;
}

static ferry_value *add_up(const ferry_roster *roster) {
    ferry_value *sum = ferry_stats_add(roster->retired, NULL);
    for (const ferry_node *node = roster->parts.first; sum && node; node = node->next) {
        const part *each = part_at(node);
        ferry_value *next =
            each->has_answered ? ferry_stats_add(sum, each->stats) : add_counts(sum, each);
        ferry_value_release(sum);
        sum = next;
    }
    return sum;
}

static ferry_value *list_parts(const ferry_roster *roster, size_t *out_answer_count) {
    ferry_value **pairs = calloc(2 * roster->parts.count + 1, sizeof(ferry_value *));
    size_t count = 0;
    for (const ferry_node *node = roster->parts.first; pairs && node; node = node->next) {
        const part *each = part_at(node);
        pairs[count++] = ferry_string_create(each->name);
        pairs[count++] = each->has_answered ? ferry_value_retain(each->stats) : ferry_none_create();
        *out_answer_count += each->has_answered;
    }
    ferry_value *parts = pairs ? ferry_map_create(count / 2, pairs) : NULL;
    free(pairs);
    return parts;
}

ferry_value *ferry_roster_report(const ferry_roster *roster, size_t *answer_count) {
    ferry_value *sum = add_up(roster);
    ferry_value *stats = ferry_stats_change(
        sum, FERRY_MAP(ferry_string_create(roster->key), list_parts(roster, answer_count)));
    ferry_value_release(sum);
    return stats;
}

static void count_down(gathering *self) {
    if (--self->open_count > 0) {
        return;
    }
    size_t answer_count = 0;
    ferry_value *stats = ferry_roster_report(self->roster, &answer_count);
    self->on_done(self->context, stats, answer_count);
    free(self);
}

static void on_answer(void *context, ferry_future *future) {
    const question *self = context;
    ferry_roster_note(self->owner->roster, self->name, self->incarnation, future);
    free(self->name);
    ferry_future_release(future);
    count_down(self->owner);
}

// A call through the client could go to any of its replicas. NULL if the server has no room.
static ferry_future *send_question(ferry_subchannel *subchannel, int64_t deadline_ns) {
    ferry_client *client = subchannel->client;
    ferry_future *future = NULL;
    if (subchannel == &client->subchannel) {
        ferry_request request = {.method = FERRY_METHOD_HISTOGRAMS, .deadline_ns = deadline_ns};
        ferry_client_submit(client, &request, &future, NULL);
        return future;
    }
    ferry_value *args = ferry_tuple_create(0, NULL);
    ferry_outgoing outgoing = {
        .frame = {.type = FERRY_FRAME_CALL, .name_bytes = sizeof FERRY_METHOD_HISTOGRAMS - 1},
        .method = FERRY_METHOD_HISTOGRAMS,
        .value = args};
    if (args && ferry_value_measure(args, &outgoing.extent, NULL) == FERRY_OK &&
        (ferry_subchannel_has_credit(subchannel) ||
         ferry_subchannel_may_pass(subchannel, &outgoing))) {
        future = ferry_future_create(client, deadline_ns);
    }
    ferry_error cause;
    if (future &&
        ferry_subchannel_send(subchannel, &future->attempt, &outgoing, deadline_ns, &cause)) {
        ferry_future_end(future, &cause, NULL);
    } else if (future && future->client) {
        ferry_future_start_timer(future);
    }
    ferry_value_release(args);
    return future;
}

static void ask(question *self, const ferry_roster_source *source, int64_t deadline_ns) {
    part *asked = find_or_add(self->owner->roster, source->name);
    const ferry_connection *connection = source->subchannel ? source->subchannel->connection : NULL;
    self->incarnation = connection ? connection->peer.incarnation : 0;
    self->name = connection ? strdup(source->name) : NULL;
    ferry_future *future = self->name ? send_question(source->subchannel, deadline_ns) : NULL;
    if (future) {
        self->owner->open_count++;
        ferry_future_on_done(future, on_answer, self, NULL);
        return;
    }
    free(self->name);
    if (asked) {
        asked->has_answered = false;
    }
}

static void retire_others(ferry_roster *roster, const ferry_roster_source *sources, size_t count) {
    for (ferry_node *node = roster->parts.first; node;) {
        part *each = part_at(node);
        node = node->next;
        size_t index = 0;
        while (index < count && strcmp(sources[index].name, each->name) != 0) {
            index++;
        }
        if (index == count) {
            retire(roster, each);
        }
    }
}

void ferry_roster_gather(ferry_roster *roster, const ferry_roster_source *sources, size_t count,
                         int64_t deadline_ns, ferry_roster_done_fn *on_done, void *context) {
    gathering *self = malloc(sizeof *self + count * sizeof *self->questions);
    if (!self) {
        on_done(context, NULL, 0);
        return;
    }
    *self = (gathering){.roster = roster, .open_count = 1, .on_done = on_done, .context = context};
    retire_others(roster, sources, count);
    int64_t now_ns = ferry_now_ns();
    int64_t due_ns = now_ns + FERRY_MIN((deadline_ns - now_ns) / 2, MAX_WAIT_NS);
    for (size_t index = 0; index < count; index++) {
        self->questions[index].owner = self;
        ask(&self->questions[index], &sources[index], due_ns);
    }
    count_down(self);
}

void ferry_roster_clear(ferry_roster *roster) {
    while (roster->parts.first) {
        part *each = part_at(ferry_list_pop(&roster->parts));
        ferry_value_release(each->stats);
        free(each);
    }
    ferry_value_release(roster->retired);
    roster->retired = NULL;
}

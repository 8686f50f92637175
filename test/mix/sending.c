/* Sends letters and calls, withdraws and cancels some, and checks what comes of them. */
#include "letters.h"
#include "parts.h"

/* A worker's letters to one peer and channel. */
static _Thread_local struct sequence {
    uint32_t last, last_certain;
} sequences[MOST_RANKS][CHANNELS];

struct draft {
    struct heading heading;
    struct letter letter;
    struct sequence *sequence;
    struct account *account;
    int timeout_ms;
};

static void compose(struct draft *draft, unsigned worker, parcel_peer to, enum answer answer)
{
    uint32_t channel = one_in(2) ? parcel_thread_channel(port) : (uint32_t)below(CHANNELS);
    REQUIRE(channel < CHANNELS, "a thread was given channel %u", channel);
    draft->sequence = &sequences[to][channel];
    draft->account = &board->of[me].accounts[worker][to];
    draft->timeout_ms = one_in(2) ? 0 : PATIENCE_MS;
    draft->heading = (struct heading){.key = below(UINT64_MAX),
                                      .worker = worker,
                                      .number = draft->sequence->last + 1,
                                      .follows = draft->sequence->last_certain,
                                      .answer = (uint16_t)answer,
                                      .may_vanish = one_in(10)};
    struct letter *letter = &draft->letter;
    letter_write(letter, to, draft->heading);
    letter->message.action = one_in(2) ? WHOLE_LETTER : BODY_FIRST_LETTER;
    letter->message.channel = channel;
    if (draft->timeout_ms == 0)
        letter->loan->excuses |= EXCUSE(PARCEL_EAGAIN);
    if (draft->heading.may_vanish)
        letter->loan->successes = &draft->account->confirmed;
}

static void withdraw(const struct loan *loan)
{
    if (one_in(2)) /* so that it is caught further on its way */
        succeeded("progress", me, 0, parcel_progress(port, 0), NULL);
    int count = parcel_withdraw(port, one_in(2) ? loan->peer : PARCEL_ALL_PEERS, loan, PATIENCE_MS);
    succeeded("a withdrawal", me, 0, count, NULL);
    REQUIRE(count <= 1, "one send was withdrawn as %d", count);
}

/* A refused letter's number is used again, so the receiver would notice if it came after all. */
static void follow_up(struct draft *draft, int status, const parcel_error *error)
{
    if (!letter_sent(&draft->letter, status, error))
        return;
    draft->sequence->last = draft->heading.number;
    if (draft->heading.may_vanish) {
        withdraw(draft->letter.loan);
    } else {
        draft->sequence->last_certain = draft->heading.number;
        draft->account->accepted++;
    }
}

void step_send(unsigned worker, parcel_peer to)
{
    struct draft draft;
    parcel_error error;
    compose(&draft, worker, to, NOT_A_CALL);
    follow_up(&draft, parcel_post(port, &draft.letter.message, draft.timeout_ms, &error), &error);
}

static void tally_failed_call(int code)
{
    if (code == PARCEL_EREMOTE)
        tally(REJECTED_CALL);
    if (code == PARCEL_ENOREPLY)
        tally(IGNORED_CALL);
    if (code == PARCEL_ETIMEDOUT)
        tally(TIMED_OUT_CALL);
}

static void on_reply(parcel *reply, const parcel_error *error, void *arg)
{
    struct loan *call = arg;
    REQUIRE(!reply != !error, "a call must end with either a reply or an error");
    if (error) {
        tally_failed_call(error->code);
        loan_end(call, error->code, error);
        return;
    }
    REQUIRE(parcel_source(reply) == call->peer && letter_read(reply).key == call->reply_key,
            "a call got a reply that was not meant for it");
    fetch_somehow(reply);
    loan_end(call, 0, NULL);
}

/* The call itself has no buffer, but must have one outcome like any loan. */
static struct loan *open_call(const struct draft *draft)
{
    struct loan *call = loan_create(ANSWERED_CALL, draft->letter.message.to, 0);
    call->excuses = draft->letter.loan->excuses;
    if (draft->heading.answer == ANSWER)
        call->reply_key = reply_key_of(draft->heading);
    if (draft->heading.answer == REJECT)
        call->excuses |= EXCUSE(PARCEL_EREMOTE);
    if (draft->heading.answer == IGNORE || draft->heading.may_vanish)
        call->excuses |= EXCUSE(PARCEL_ENOREPLY);
    return call;
}

void step_call(unsigned worker, parcel_peer to)
{
    static const enum answer answers[] = {ANSWER, ANSWER, ANSWER, ANSWER, REJECT, IGNORE};
    struct draft draft;
    compose(&draft, worker, to, answers[below(sizeof answers / sizeof *answers)]);
    if (one_in(2))
        draft.letter.message.flags |= PARCEL_FETCH_REPLY;

    struct loan *call = open_call(&draft);
    bool will_cancel = one_in(8);
    int reply_timeout_ms = one_in(8) ? (int)below(3) : PARCEL_FOREVER;
    if (will_cancel)
        call->excuses |= EXCUSE(PARCEL_ECANCELED);
    if (reply_timeout_ms != PARCEL_FOREVER)
        call->excuses |= EXCUSE(PARCEL_ETIMEDOUT);

    parcel_call_id id;
    parcel_error error;
    int status = parcel_call(port, &draft.letter.message, reply_timeout_ms, on_reply, call, &id,
                             draft.timeout_ms, &error);
    follow_up(&draft, status, &error);
    if (status < 0) {
        loan_end(call, status, &error);
    } else if (will_cancel &&
               succeeded("a cancel", to, EXCUSE(PARCEL_ESTATE), parcel_cancel(port, id), NULL)) {
        call->promised = PARCEL_ECANCELED;
        tally(CANCELED_CALL);
    }
}

void step_flush(unsigned worker, parcel_peer to)
{
    const struct account *account = &board->of[me].accounts[worker][to];
    parcel_error error;
    if (!succeeded("a flush", to, 0, parcel_flush(port, to, PATIENCE_MS, &error), &error))
        return;
    unsigned long handled = account->handled;
    REQUIRE(handled == account->accepted, "a flush returned with %lu of %lu parcels handled",
            handled, account->accepted);
    tally(FLUSH);
}

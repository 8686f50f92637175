/* Reductions: recursive doubling for a few bytes, and for more Rabenseifner's recursive halving and
 * doubling. Both pair the nearest members first, and so combine in the same order. Where ranks fill
 * one host after another, that also keeps the largest messages within a host.
 *
 * The pairs need a power of two. The first members beyond that *fold* two into one at the start:
 * the even one gives its part to the odd one, and waits for the result. */
#include "layers/collective/algorithms.h"

#include "base/util.h"

struct cube {
    size_t size, folded; /* its corners, and how many of them stand for two members */
    size_t corner;       /* this member's, or its partner's */
    bool has_two, sits_out;
};

static size_t corner_of(const struct cube *cube, size_t member)
{
    return member < 2 * cube->folded ? member / 2 : member - cube->folded;
}

static size_t member_at(const struct cube *cube, size_t corner)
{
    return corner < cube->folded ? 2 * corner + 1 : corner + cube->folded;
}

static struct cube cube_of(const struct layout *layout)
{
    struct cube cube = {.size = (size_t)1 << log2_floor(layout->size)};
    cube.folded = layout->size - cube.size;
    cube.corner = corner_of(&cube, layout->own);
    cube.has_two = layout->own < 2 * cube.folded;
    cube.sits_out = cube.has_two && layout->own % 2 == 0;
    return cube;
}

size_t plan_partners(const struct layout *layout, size_t partners[MOST_PARTNERS])
{
    struct cube cube = cube_of(layout);
    size_t count = 0;
    if (cube.has_two)
        partners[count++] = layout->own ^ 1;
    for (size_t bit = 1; bit < cube.size && !cube.sits_out; bit *= 2)
        partners[count++] = member_at(&cube, cube.corner ^ bit);
    return count;
}

/* The bytes of one reduction, as this member has them. */
struct reducing {
    struct schedule *schedule;
    struct cube cube;
    const unsigned char *sum; /* so far: at first the input, and then `work` */
    unsigned char *work, *inbox;
    size_t element_size;
};

struct elements {
    size_t first, count;
};

static void receive_and_combine(struct reducing *reducing, size_t member, bool is_earlier,
                                struct elements part)
{
    size_t at = part.first * reducing->element_size;
    size_t size = part.count * reducing->element_size;
    schedule_receive(reducing->schedule, member, reducing->inbox, size);
    schedule_wait(reducing->schedule, STEP_WAIT_RECEIVES);
    schedule_combine(reducing->schedule, reducing->work + at,
                     is_earlier ? reducing->inbox : reducing->sum + at,
                     is_earlier ? reducing->sum + at : reducing->inbox, size);
    reducing->sum = reducing->work;
}

static void send_part(const struct reducing *reducing, size_t member, struct elements part)
{
    schedule_send(reducing->schedule, member, reducing->sum + part.first * reducing->element_size,
                  part.count * reducing->element_size);
}

static void double_recursively(struct reducing *reducing, struct elements all)
{
    const struct cube *cube = &reducing->cube;
    for (size_t bit = 1; bit < cube->size; bit *= 2) {
        send_part(reducing, member_at(cube, cube->corner ^ bit), all);
        receive_and_combine(reducing, member_at(cube, cube->corner ^ bit), cube->corner & bit, all);
    }
}

static struct elements half_of(struct elements whole, bool is_upper)
{
    return is_upper
               ? (struct elements){whole.first + whole.count / 2, whole.count - whole.count / 2}
               : (struct elements){whole.first, whole.count / 2};
}

/* Each corner reduces a part, and the parts are then gathered: everywhere, or towards one corner.
 */
static void halve_and_gather(struct reducing *reducing, struct elements all, size_t target)
{
    const struct cube *cube = &reducing->cube;
    struct elements parts[MOST_PARTNERS] = {all};
    size_t level = 0;
    for (size_t bit = 1; bit < cube->size; bit *= 2, level++) {
        bool is_upper = cube->corner & bit;
        parts[level + 1] = half_of(parts[level], is_upper);
        send_part(reducing, member_at(cube, cube->corner ^ bit), half_of(parts[level], !is_upper));
        receive_and_combine(reducing, member_at(cube, cube->corner ^ bit), is_upper,
                            parts[level + 1]);
    }
    schedule_wait(reducing->schedule, STEP_WAIT_ALL);
    while (level-- > 0) {
        size_t bit = (size_t)1 << level;
        size_t partner = member_at(cube, cube->corner ^ bit);
        struct elements theirs = half_of(parts[level], !(cube->corner & bit));
        bool is_last = target != EVERY_MEMBER && (cube->corner ^ target) & bit;
        if (is_last || target == EVERY_MEMBER)
            send_part(reducing, partner, parts[level + 1]);
        if (is_last)
            return;
        schedule_receive(reducing->schedule, partner,
                         reducing->work + theirs.first * reducing->element_size,
                         theirs.count * reducing->element_size);
        schedule_wait(reducing->schedule, STEP_WAIT_RECEIVES);
    }
}

void plan_reduce(struct schedule *schedule, const struct layout *layout, const void *in, void *out,
                 size_t count, size_t element_size, size_t root)
{
    struct cube cube = cube_of(layout);
    size_t size = count * element_size;
    size_t partner = layout->own ^ 1;
    bool wants_result = root == EVERY_MEMBER || root == layout->own;
    if (cube.sits_out) {
        schedule_send(schedule, partner, in, size);
        schedule_wait(schedule, STEP_WAIT_ALL);
        schedule_receive(schedule, partner, out, wants_result ? size : 0);
        return;
    }
    size_t inbox_size = round_up(
        cube.has_two || size <= LARGEST_COPIED ? size : size / 2 + element_size, CACHE_LINE);
    unsigned char *scratch = schedule_scratch(schedule, inbox_size + (wants_result ? 0 : size));
    if (!scratch)
        return;
    struct reducing reducing = {schedule,
                                cube,
                                size > 0 ? in : scratch,
                                wants_result && size > 0 ? out : scratch + inbox_size,
                                scratch,
                                element_size};
    struct elements all = {0, count};
    if (cube.has_two)
        receive_and_combine(&reducing, partner, true, all);
    if (size <= LARGEST_COPIED)
        double_recursively(&reducing, all);
    else
        halve_and_gather(&reducing, all, root == EVERY_MEMBER ? root : corner_of(&cube, root));
    schedule_copy(schedule, reducing.work, reducing.sum, size);
    if (cube.has_two)
        schedule_send(schedule, partner, reducing.work,
                      root == EVERY_MEMBER || root == partner ? size : 0);
}

void plan_barrier(struct schedule *schedule, const struct layout *layout)
{
    plan_reduce(schedule, layout, NULL, NULL, 0, 1, EVERY_MEMBER);
}

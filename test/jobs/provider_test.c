/* The scenarios, as jobs of real processes on the provider that PARCEL_PROVIDER names. */
#include "run.h"

#include <stdio.h>
#include <string.h>

/* TEST_MOST_RANKS keeps jobs small where each process is dear. */
static unsigned many(unsigned ranks)
{
    return (unsigned)min_u64(ranks, setting("TEST_MOST_RANKS", ranks));
}

SCENARIO_TEST(delivery, sizes_around_every_threshold, 2)
SCENARIO_TEST(delivery, any_number_of_chunks, 2)
SCENARIO_TEST(delivery, smallest_settings_still_deliver, 2)
SCENARIO_TEST(delivery, lone_parcels_fit_the_receivers_smaller_packets, 2)
SCENARIO_TEST(delivery, parcels_above_the_providers_limit, 2)
SCENARIO_TEST(delivery, parcels_beyond_four_gibibytes, 2)
SCENARIO_TEST(delivery, parcel_over_the_cap_is_refused, 2)

SCENARIO_TEST(sending, each_protocol_really_runs, 2)
SCENARIO_TEST(sending, pool_and_regions_need_no_registration, 2)
SCENARIO_TEST(sending, pool_stops_at_its_cap_and_recovers, 1)
SCENARIO_TEST(sending, given_buffers_go_back_to_the_pool, 2)
SCENARIO_TEST(sending, lent_answer_carries_the_receipt, 2)
SCENARIO_TEST(sending, parcels_share_packets_until_pushed, 2)
SCENARIO_TEST(sending, batching_can_be_switched_off, 2)
SCENARIO_TEST(sending, poller_sends_what_was_batched, 2)
SCENARIO_TEST(sending, bad_sends_are_refused_with_no_effect, 1)
SCENARIO_TEST(sending, unknown_action_is_reported_to_its_sender, 2)

SCENARIO_TEST(receiving, deferred_fetch_holds_up_nothing, 2)
SCENARIO_TEST(receiving, unfetched_chunks_are_declined, 2)
SCENARIO_TEST(receiving, kept_parcels_hold_up_a_drain, 2)
SCENARIO_TEST(receiving, detached_parcels_outlive_the_port, 2)
SCENARIO_TEST(receiving, handler_can_change_the_actions, 2)
SCENARIO_TEST(receiving, callbacks_cannot_block_and_sends_run_none, 1)

SCENARIO_TEST(receiving, kept_chunks_survive_their_packets, 2)
SCENARIO_TEST(receiving, any_range_goes_into_any_pieces, 2)
SCENARIO_TEST(sending, read_only_chunks_are_sent, 2)
SCENARIO_TEST(sending, flush_can_wait_for_fetches_too, 2)
SCENARIO_TEST(sending, withdrawn_buffers_come_back_from_a_healthy_peer, 2)
SCENARIO_TEST(sending, sends_of_one_buffer_share_a_registration, 2)
SCENARIO_TEST(sending, transfers_take_few_registrations_and_round_trips, 2)

SCENARIO_TEST(sending, withdrawn_parcels_that_wait_for_credit_come_back, 2)
SCENARIO_TEST(sending, withdrawn_chunk_comes_back_after_a_range_was_read, 2)
SCENARIO_TEST(sending, flush_of_fetches_reports_a_peer_that_was_lost_with_them, 2)
SCENARIO_TEST(hosts, receiver_without_descriptors_names_its_limit, 2)
SCENARIO_TEST(threads, batch_leaves_a_lane_whose_thread_has_gone, 2)
SCENARIO_TEST(windows, puts_and_gets_of_every_size_land, 3)
SCENARIO_TEST(windows, pages_go_where_their_list_says, 2)
SCENARIO_TEST(windows, notification_comes_after_the_last_byte, 2)
SCENARIO_TEST(windows, atomics_exclude_each_other_on_every_link, 4)
SCENARIO_TEST(windows, bad_offsets_rights_and_rkeys_harm_nobody, 2)
SCENARIO_TEST(windows, the_target_checks_every_page, 2)
SCENARIO_TEST(windows, windows_and_regions_may_be_empty, 2)
SCENARIO_TEST(windows, a_plain_put_wakes_whoever_waits_for_its_word, 2)
SCENARIO_TEST(windows, completions_of_puts_do_not_pile_up, 2)
SCENARIO_TEST(windows, an_evicted_peer_cannot_write_to_an_allocated_window, 2)
SCENARIO_TEST(delivery, scattered_pages_arrive_whole_in_few_reads, 2)
SCENARIO_TEST(native, put_and_get_complete_while_their_target_sleeps, 2)
SCENARIO_TEST(native, put_after_a_revocation_misses_and_harms_nobody, 2)
SCENARIO_TEST(native, puts_stop_at_an_eviction, 2)
SCENARIO_TEST(native, stopped_peers_put_misses_a_revoked_window, 2)
SCENARIO_TEST(native, stopped_peers_put_misses_after_its_eviction, 2)
SCENARIO_TEST(native, revocation_harms_no_other_window, 2)
SCENARIO_TEST(native, notification_follows_while_its_origin_computes, 2)
SCENARIO_TEST(native, large_put_wakes_whoever_waits_for_its_word, 2)
SCENARIO_TEST(costs, windows_and_remotes_take_no_descriptor_or_mapping_each, 2)
SCENARIO_TEST(costs, freed_shared_windows_give_all_their_memory_back, 1)
SCENARIO_TEST(costs, idle_teams_keep_no_scratch_memory_each, 2)
SCENARIO_TEST(costs, any_number_of_sends_can_be_withdrawn_one_by_one, 2)
SCENARIO_TEST(admission, another_user_needs_a_key, 1)
SCENARIO_TEST(admission, another_user_gets_in_with_a_key, 1)
SCENARIO_TEST(admission, guests_beyond_a_limit_are_refused_by_name, 1)
SCENARIO_TEST(teams, a_nan_always_comes_out_of_an_extreme, 5)
SCENARIO_TEST(teams, an_all_to_all_works_in_place, 5)
SCENARIO_TEST(teams, other_overlaps_are_refused, 2)
SCENARIO_TEST(teams, kept_parcels_starve_no_collective_and_no_window, 2)
SCENARIO_TEST(teams, teams_that_are_ahead_starve_no_other, 2)
SCENARIO_TEST(teams, a_team_that_was_never_made_holds_no_buffer, 2)
SCENARIO_TEST(teams, a_cancellation_passes_through_members_that_never_made_the_team, 4)
SCENARIO_TEST(teams, a_rank_without_teams_holds_up_no_flush, 2)
SCENARIO_TEST(windows, pages_that_overlap_are_copied_or_refused, 1)
SCENARIO_TEST(windows, an_eviction_stops_a_batch_of_puts, 2)
SCENARIO_TEST(receiving, a_withdrawn_chunk_overlaps_nothing, 1)
SCENARIO_TEST(receiving, places_of_a_fetch_may_not_overlap, 2)
SCENARIO_TEST(admission, silent_strangers_take_few_descriptors, 1)
SCENARIO_TEST(teams, collectives_match_a_serial_reference_on_teams_of_every_size, 17)
SCENARIO_TEST(teams, built_in_reductions_are_right_and_reproducible, 3)
SCENARIO_TEST(teams, collectives_run_side_by_side_without_blocking, 3)
SCENARIO_TEST(teams, timed_out_collectives_can_be_resumed_or_cancelled, 2)
SCENARIO_TEST(teams, mismatched_arguments_fail_on_every_member, 5)
SCENARIO_TEST(stalls, first_parcel_leaves_while_its_sender_computes, 2)
SCENARIO_TEST(stalls, batch_leaves_while_its_sender_computes, 2)
SCENARIO_TEST(stalls, backlog_and_large_parcels_leave_while_their_sender_computes, 2)
SCENARIO_TEST(stalls, stopped_guests_waits_for_the_lease_do_not_add_up, 1)
SCENARIO_TEST(stalls, wait_that_is_over_at_once_still_pushes, 2)
SCENARIO_TEST(stalls, last_ack_leaves_while_its_sender_computes, 2)
SCENARIO_TEST(stalls, delayed_ack_leaves_while_its_sender_computes, 2)
SCENARIO_TEST(stalls, oversize_parcel_for_a_busy_rank_holds_up_no_other, 4)
SCENARIO_TEST(stalls, evicted_guests_hold_nothing, 1)
SCENARIO_TEST(stalls, a_server_outlasts_hundreds_of_guests, 1)
SCENARIO_TEST(hosts, child_cannot_disturb_its_parents_port, 2)
SCENARIO_TEST(hosts, lack_of_descriptors_loses_nobody, 3)
SCENARIO_TEST(threads, waiter_wakes_before_the_next_handler_ends, 2)
SCENARIO_TEST(threads, polling_thread_lets_a_sender_in, 1)
SCENARIO_TEST(threads, lanes_of_absent_threads_are_served, 2)

SCENARIO_TEST(waiting, state_shows_what_is_stuck, 2)
SCENARIO_TEST(waiting, flush_waits_for_the_handler, 2)
SCENARIO_TEST(waiting, barrier_waits_for_every_rank, many(7))
SCENARIO_TEST(waiting, first_sleep_needs_no_new_descriptor, 1)
SCENARIO_TEST(waiting, idle_in_the_library, 2)
SCENARIO_TEST(waiting, idle_in_the_callers_epoll, 2)
SCENARIO_TEST(waiting, idle_with_polling_threads, 2)
SCENARIO_TEST(waiting, ring_with_default_settings, many(8))
SCENARIO_TEST(waiting, ring_that_sleeps_at_once, 3)
SCENARIO_TEST(waiting, ring_of_sleeping_pollers, 3)
SCENARIO_TEST(waiting, ring_in_the_callers_epoll, 3)
SCENARIO_TEST(waiting, close_after_a_timed_out_drain_loses_nothing, 2)
SCENARIO_TEST(waiting, busy_lane_does_not_starve_another, 1)
SCENARIO_TEST(waiting, slow_handler_leaves_buffers_for_other_channels, 2)
SCENARIO_TEST(waiting, wake_reaches_every_kind_of_wait, 1)

SCENARIO_TEST(lifetime, send_to_an_absent_rank_does_not_block, 2)
SCENARIO_TEST(lifetime, different_providers_are_refused, 2)
SCENARIO_TEST(lifetime, wrong_job_key_is_refused, 2)
SCENARIO_TEST(lifetime, last_parcel_before_close_arrives, 4)
SCENARIO_TEST(lifetime, handler_can_request_shutdown, 2)
SCENARIO_TEST(lifetime, close_fails_what_is_left, 2)
SCENARIO_TEST(lifetime, buffer_taken_back_is_never_accepted, 2)
SCENARIO_TEST(lifetime, cycles_leave_nothing_behind, 2)
SCENARIO_TEST(lifetime, signal_handlers_are_left_alone, 2)
SCENARIO_TEST(lifetime, two_ports_in_one_process_stay_apart, 2)

SCENARIO_TEST(starting, missing_ranks_are_named, 4)
SCENARIO_TEST(starting, rank_that_cannot_start_tells_the_others, 3)
SCENARIO_TEST(starting, store_wait_keeps_the_port_moving, 2)
SCENARIO_TEST(starting, timer_signals_and_children_do_no_harm, 2)

SCENARIO_TEST(pressure, hoarded_small_parcels_stay_within_budget, many(8))
SCENARIO_TEST(pressure, hoarded_large_parcels_stay_within_budget, many(8))
SCENARIO_TEST(pressure, kept_oversize_body_holds_the_lease, 3)
SCENARIO_TEST(pressure, full_channel_stalls_only_itself, 2)
SCENARIO_TEST(pressure, smallest_pools_do_not_deadlock, many(16))
SCENARIO_TEST(pressure, absent_rank_does_not_block_other_pairs, 3)
SCENARIO_TEST(pressure, overdraft_leaves_room_for_other_sends, 2)
SCENARIO_TEST(pressure, untaken_replies_hold_up_only_their_caller, 3)
SCENARIO_TEST(pressure, untaken_one_sided_replies_are_bounded, 2)
SCENARIO_TEST(pressure, kept_requests_leave_room_for_nested_calls, 2)
SCENARIO_TEST(threads, slow_completion_of_a_fetch_holds_up_no_parcel, 1)
SCENARIO_TEST(threads, slow_handler_of_own_parcel_holds_up_no_other_channel, 1)
SCENARIO_TEST(pressure, threads_all_send_and_poll, 2)

Test(lifetime, first_contact_between_all_ranks)
{
    for (uint64_t launch = 0; launch < quick_or_thorough(2, 200); launch++)
        run_scenario("first_contact_between_all_ranks", many(8));
}

Test(lifetime, close_waits_for_forwarded_parcels)
{
    run_scenario("close_waits_for_forwarded_parcels", 2);
    run_scenario("close_waits_for_forwarded_parcels", 3);
    run_scenario("close_waits_for_forwarded_parcels", many(8));
}

static void run_verified(const char *test, const char *flags)
{
    const char *largest = is_slow_machine() ? "9M" : "64M";
    expect(run("parcel-bench %s --verify --iters 4 --sizes 0,1,8,1K,4K,64K,1M,%s %s", test, largest,
               flags),
           0, is_slow_machine() ? "9 MiB" : "64 MiB");
}

Test(programs, verified_pingpong)
{
    run_verified("pingpong", "");
    run_verified("pingpong", "--pollers 1 --memory pool");
}

Test(programs, verified_stream)
{
    run_verified("stream", "");
    run_verified("stream", "--pollers 1 --threads 2");
}

Test(programs, soak)
{
    expect(run("parcel-run -n %u parcel-bench soak --seconds %d --seed %d", many(8),
               (int)quick_or_thorough(2, 20), (int)test_seed()),
           0, "every byte checked");
    expect(
        run("PARCEL_LANES=2 parcel-run -n 2 parcel-bench soak --seconds 1 --threads 3 --pollers 2"),
        0, "mixed");
}

Test(programs, work_stealing_counts_queens)
{
    int queens = is_slow_machine() ? 11 : 14;
    const struct outcome *outcome = run("parcel-run -n 3 \"$BUILD/examples/nqueens\" %d 2", queens);
    expect(outcome, 0, queens == 14 ? "14 queens: 365596 solutions" : "11 queens: 2680 solutions");
}

SCENARIO_TEST(calls, calls_around_every_threshold, 2)
SCENARIO_TEST(calls, every_way_that_a_call_can_end, 2)
SCENARIO_TEST(calls, deadlines_and_cancels_give_one_outcome_each, 2)
SCENARIO_TEST(calls, close_ends_unanswered_calls, 2)
SCENARIO_TEST(calls, abort_fails_everything_and_tells_the_peers, 2)
SCENARIO_TEST(calls, calls_on_the_smallest_pools_survive_a_pause, many(16))

SCENARIO_TEST(guests, guests_come_and_go, 1)
SCENARIO_TEST(guests, refusals_name_their_cause, 1)
SCENARIO_TEST(guests, silent_callers_are_hung_up_on, 1)
SCENARIO_TEST(guests, interrupted_clients_leave_the_server_whole, 1)
SCENARIO_TEST(guests, kills_at_random_moments_harm_no_survivor, 1)
SCENARIO_TEST(guests, departed_clients_are_forgotten, 1)
SCENARIO_TEST(guests, restarted_server_is_a_new_peer, 1)

SCENARIO_TEST(network, silent_link_loses_the_peer_and_a_gap_does_not, 1)
SCENARIO_TEST(network, broken_data_path_fails_the_peer, 1)
SCENARIO_TEST(network, buffers_of_failed_transfers_are_left_alone, 1)

SCENARIO_TEST(failure, load_and_computing_evict_nobody, many(4))
SCENARIO_TEST(failure, detector_can_be_switched_off, 2)

static void run_with_survivors(const char *name, unsigned ranks, unsigned survivors, uint64_t seed)
{
    const struct outcome *outcome =
        run("TEST_SEED=%d parcel-run -n %u --keep-going \"$BUILD/test/scenarios\" %s", (int)seed,
            ranks, name);
    unsigned found = 0;
    skip_if_asked(outcome);
    for (const char *at = outcome->output; (at = strstr(at, "survived")) != NULL; at++)
        found++;
    expect(outcome, survivors < ranks ? 137 : 0,
           found == survivors && !strstr(outcome->output, "exited with")
               ? ""
               : "that the rest survived");
}

Test(failure, rank_killed_before_first_contact)
{
    run_with_survivors("rank_killed_before_first_contact", 3, 2, test_seed());
}

Test(failure, child_does_not_hide_its_parents_death)
{
    run_with_survivors("child_does_not_hide_its_parents_death", 2, 1, test_seed());
}

Test(failure, survivors_form_a_team_and_go_on)
{
    run_with_survivors("survivors_form_a_team_and_go_on", 6, 4, test_seed());
}

Test(failure, teams_go_on_from_the_first_moment_to_the_last)
{
    run_with_survivors("a_rank_may_die_before_the_first_team", 4, 3, test_seed());
    run_with_survivors("survivors_may_leave_as_soon_as_they_have_finished", 5, 4, test_seed());
    run_with_survivors("a_rank_that_leaves_is_heard_out", 3, 2, test_seed());
    run_with_survivors("nobody_waits_for_a_member_that_has_left", 3, 2, test_seed());
    run_with_survivors("a_shrink_outlasts_a_rank_that_leaves_meanwhile", 6, 5, test_seed());
    run_with_survivors("a_shrink_leaves_out_ranks_that_are_closing", 8, 7, test_seed());
    run_with_survivors("the_first_team_leaves_out_ranks_that_are_closing", 8, 7, test_seed());
}

Test(failure, rank_killed_when_idle)
{
    run_with_survivors("rank_killed_when_idle", 3, 2, test_seed());
}

Test(failure, rank_killed_under_load)
{
    run_with_survivors("rank_killed_under_load", 3, 2, test_seed());
}

Test(failure, stopped_rank_is_lost_and_told_so)
{
    run_with_survivors("stopped_rank_is_lost_and_told_so", 2, 2, test_seed());
}

Test(failure, rank_killed_during_close)
{
    for (uint64_t launch = 0; launch < quick_or_thorough(2, 100); launch++)
        run_with_survivors("rank_killed_during_close", many(8), many(8) - 1,
                           7 * test_seed() + launch);
}

/* On shm the survivor may be spinning inside libfabric, and must be told all the same. */
Test(failure, soak_names_a_rank_that_dies)
{
    for (uint64_t launch = 0; launch < quick_or_thorough(1, 40); launch++)
        expect(run("cd $TEST_DIRECTORY; parcel-run -n 2 --keep-going sh -c 'echo $$ >$PARCEL_RANK; "
                   "PARCEL_LOG=debug exec parcel-bench soak --seconds 90' >log 2>&1 & "
                   "until grep -qs 'first contact with rank' log; do sleep 0.1; done; sleep 0.3; "
                   "kill -9 $(cat 1); wait; grep -v debug log"),
               0, "parcel-bench: rank 0: peer 1 is lost");
}

Test(programs, verified_calls)
{
    expect(run("parcel-bench call --verify --iters 40 --sizes 0,8,4K,1M --threads 2 --json"), 0,
           "\"size\": 1048576, \"latency_us\"");
}

Test(programs, key_value_service)
{
    expect(run("cd $TEST_DIRECTORY; $BUILD/examples/kv-server 127.0.0.1:0 >address & until [ -s "
               "address ]; do sleep 0.1; done; "
               "kv() { $BUILD/examples/kv-client $(cat address) \"$@\"; }; "
               "kv put colour red && kv put colour blue && kv get colour && ! kv get shape && kv "
               "quit && wait $!"),
           0, "blue\npeer 4294967297 answered: no such key");
}

Test(programs, conjugate_gradient_finds_the_solution)
{
    expect(run("parcel-run -n 3 $BUILD/examples/conjugate-gradient %d", is_slow_machine() ? 9 : 60),
           0, "is right");
}

Test(programs, cache_is_handed_over)
{
    expect(run("cd $TEST_DIRECTORY; mkfifo address; $BUILD/examples/cache-handover prefill "
               "127.0.0.1:0 >address & "
               "$BUILD/examples/cache-handover decode $(head -1 address) && wait $!"),
           0, "96 pages came, with 0 wrong bytes");
}

Test(programs, verified_one_sided_and_allreduce)
{
    expect(run("for test in put get atomic allreduce; do parcel-bench $test --verify --iters 10 "
               "--sizes 8,64K --json || exit; done"),
           0, "\"latency_us\"");
}

Test(programs, heat_is_the_same_on_any_number_of_ranks)
{
    const char *plate = is_slow_machine() ? "300 9" : "2500 12";
    char serial[32];
    snprintf(serial, sizeof serial, "%.31s", run("$BUILD/examples/heat %s", plate)->output);
    cr_assert_eq(strlen(serial), 17, "%s", serial);
    expect(run("parcel-run -n 3 $BUILD/examples/heat %s", plate), 0, serial);
    cr_assert_str_neq(run("$BUILD/examples/heat %s0", plate)->output, serial);
}

Test(programs, verified_updates_and_flow)
{
    expect(run("parcel-run -n 3 parcel-bench updates --iters 20000"), 0,
           "3 ranks, every byte checked");
    expect(run("parcel-run -n 2 parcel-bench flow --verify --iters 40 --sizes 0,8,4K,1M"), 0,
           "1 MiB");
}

SCENARIO_TEST(flows, items_fan_out_intact_and_are_answered, 3)
SCENARIO_TEST(flows, full_queue_holds_back_only_its_producers, 2)
SCENARIO_TEST(flows, nothing_from_before_a_clear_appears_after_it, 2)
SCENARIO_TEST(flows, abort_wakes_every_member_with_the_reason, 3)

Test(flows, lost_members_items_are_redelivered_or_failed)
{
    run_with_survivors("lost_members_items_are_redelivered_or_failed", 2, 1, test_seed());
}

SCENARIO_TEST(starting, rank_is_known_before_the_options_are_final, 3)

SCENARIO_TEST(threads, calls_keep_to_their_stack, 2)

//! Puts one host's clock on that of others, from the calls that no rank can end before every rank
//! has begun. All times are in microseconds.
//!
//! Ranks leave such a call at nearly the same moment, however late one came, so the differences of
//! their ends give the offset. A median for each second follows drift and ignores ranks that were
//! preempted. Where that guess would have a call end before it began elsewhere, it is bent.

/// A stretch that gets one median lasts this long at least, and has this many calls.
const STRETCH: f64 = 1e6;
const CALLS_PER_STRETCH: usize = 3;
/// NTP changes a clock's rate by up to 500 ppm, and two may be changed in opposite ways.
const MOST_DRIFT: f64 = 1e-3;

/// When the last of some ranks began a call, and when the first of them ended it.
#[derive(Clone, Copy)]
pub struct Span {
    pub last_begin: f64,
    /// Infinite unless that proves that every rank had begun.
    pub first_end: f64,
}

/// An offset that varies with time. It runs straight between its knots.
pub struct Clock {
    /// Each is a time on this clock, and what to add to it. There is at least one.
    knots: Vec<(f64, f64)>,
    /// Of the offset, beyond the knots.
    pub drift: f64,
    /// How many calls it was measured by.
    pub calls: usize,
}

/// What the offset may be at some time.
#[derive(Clone, Copy)]
struct Bounds {
    time: f64,
    least: f64,
    most: f64,
}

impl Clock {
    /// Each of `calls` is as this clock saw it, and as the others did. Without any that both saw
    /// end, the offset is the `fallback`.
    pub fn fit(calls: &[(Span, Span)], fallback: f64) -> Self {
        let guess = Self::guess(calls, fallback);
        let unbounded = |time| Bounds { time, least: f64::NEG_INFINITY, most: f64::INFINITY };
        let limits = calls.iter().flat_map(|(own, theirs)| {
            let [begin, end] = [own.last_begin, own.first_end].map(unbounded);
            let begin = Bounds { most: theirs.first_end - begin.time, ..begin };
            let end = Bounds { least: theirs.last_begin - end.time, ..end };
            [begin, end].into_iter().filter(|it| it.most.is_finite() || it.least.is_finite())
        });
        let mut points: Vec<_> = limits.map(|bounds| (bounds, false)).collect();
        points.extend(guess.knots.iter().map(|&(time, _)| (unbounded(time), true)));
        points.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));

        let mut narrowed: Vec<_> = points.iter().map(|point| point.0).collect();
        narrow(narrowed.iter_mut());
        narrow(narrowed.iter_mut().rev());
        let bent = |index: usize| {
            // Bounds that contradict each other mean that a clock has jumped.
            let Bounds { time, least, most } =
                Some(narrowed[index]).filter(|it| it.least <= it.most).unwrap_or(points[index].0);
            let offset = guess.offset(time);
            (offset.max(least).min(most), offset)
        };
        let is_bent = |index| index < points.len() && matches!(bent(index), (a, b) if a != b);
        let (mut knots, mut reached) = (Vec::new(), f64::NEG_INFINITY);
        for (index, &(Bounds { time, .. }, is_knot)) in points.iter().enumerate() {
            if is_knot || (index.saturating_sub(1)..=index + 1).any(is_bent) {
                // Time never runs backwards, so slices still nest.
                reached = reached.max(time + bent(index).0);
                knots.push((time, reached - time));
            }
        }
        Self { knots, ..guess }
    }

    fn guess(calls: &[(Span, Span)], fallback: f64) -> Self {
        let ends = calls.iter().map(|(own, theirs)| (own.first_end, theirs.first_end));
        let ends = ends.map(|(own, theirs)| (own, theirs - own));
        let mut samples: Vec<_> = ends.filter(|(_, offset)| offset.is_finite()).collect();
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut knots, mut rest) = (Vec::new(), &mut samples[..]);
        while let Some(&(start, _)) = rest.first() {
            let len = rest.partition_point(|it| it.0 < start + STRETCH).max(CALLS_PER_STRETCH);
            let len = if rest.len() < len + CALLS_PER_STRETCH { rest.len() } else { len };
            let stretch;
            (stretch, rest) = rest.split_at_mut(len);
            let time = stretch[len / 2].0;
            let median = stretch.select_nth_unstable_by(len / 2, |a, b| a.1.total_cmp(&b.1)).1;
            knots.push((time, median.1));
        }
        if knots.is_empty() {
            knots.push((0.0, fallback));
        }
        let (first, last) = (knots[0], knots[knots.len() - 1]);
        let drift = (last.1 - first.1) / (last.0 - first.0).max(STRETCH / 2.0);
        Self { knots, drift: drift.clamp(-MOST_DRIFT, MOST_DRIFT), calls: samples.len() }
    }

    pub fn offset(&self, time: f64) -> f64 {
        let next = self.knots.partition_point(|knot| knot.0 <= time);
        let (from, offset) = self.knots[next.saturating_sub(1)];
        let slope = match self.knots.get(next).filter(|_| next > 0) {
            Some((to, later)) => (later - offset) / (to - from),
            None => self.drift,
        };
        offset + slope * (time - from)
    }

    /// What the other clocks read when this one read `time`.
    pub fn convert(&self, time: f64) -> f64 {
        if time.is_finite() { time + self.offset(time) } else { time }
    }
}

/// Passes each point's bounds on to the next, loosened by what clocks can drift in between.
fn narrow<'a>(points: impl Iterator<Item = &'a mut Bounds>) {
    points.reduce(|before, point| {
        let slack = MOST_DRIFT * (point.time - before.time).abs();
        point.least = point.least.max(before.least - slack);
        point.most = point.most.min(before.most + slack);
        point
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls on two hosts, of which one is always `late` and reads `clock` of the true time. One
    /// rank in ten leaves a millisecond after it could.
    fn calls(seed: u64, gap: f64, late: f64, clock: impl Fn(f64) -> f64) -> Vec<(Span, Span)> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut leave = |all_in: f64| {
            all_in + 5.0 + 10.0 * random.f64() + if random.u8(..10) == 0 { 1000.0 } else { 0.0 }
        };
        let call = |number: u32| {
            let begin = f64::from(number) * gap;
            let own =
                Span { last_begin: clock(begin + late), first_end: clock(leave(begin + late)) };
            (own, Span { last_begin: begin, first_end: leave(begin + late) })
        };
        (0..3000).map(call).collect()
    }

    fn assert_causal(clock: &Clock, calls: &[(Span, Span)]) {
        let mut reached = f64::NEG_INFINITY;
        for (own, theirs) in calls {
            let [begin, end] = [own.last_begin, own.first_end].map(|time| clock.convert(time));
            assert!(begin <= theirs.first_end + 1e-3 && theirs.last_begin <= end + 1e-3);
            assert!(reached <= begin + 1e-3 && begin <= end + 1e-3);
            reached = end;
        }
    }

    #[test]
    fn a_clock_whose_rate_wanders_is_followed_however_late_its_rank() {
        let skewed = |time: f64| 7e9 + time * (1.0 + 80e-6) + 300.0 * (time / 1e7).sin();
        for (seed, late) in (0..12).zip([0.0, 50.0, 15_000.0].into_iter().cycle()) {
            let calls = calls(seed, 20_000.0, late, skewed);
            let clock = Clock::fit(&calls, 0.0);
            assert_causal(&clock, &calls);
            for time in (0..600).map(|tenth| f64::from(tenth) * 1e5) {
                let error = clock.convert(skewed(time)) - time;
                assert!(error.abs() < 30.0, "{error} µs at {time}, with seed {seed}");
            }
        }
    }

    #[test]
    fn a_clock_that_stood_still_keeps_calls_in_order() {
        // As in a guest that was paused for 15 ms, between two calls.
        let paused = |time: f64| time - (time - 30_002_000.0).clamp(0.0, 15_000.0);
        let calls = calls(1, 20_000.0, 0.0, paused);
        assert_causal(&Clock::fit(&calls, 0.0), &calls);
    }

    #[test]
    fn the_fallback_yields_only_to_proof() {
        assert_eq!(Clock::fit(&[], 40.0).convert(2.0), 42.0);
        let killed = Span { last_begin: 100.0, first_end: f64::INFINITY };
        let calls = [(killed, Span { last_begin: 0.0, first_end: 130.0 })];
        assert_eq!(Clock::fit(&calls, 20.0).convert(100.0), 120.0);
        assert_eq!(Clock::fit(&calls, 5000.0).convert(100.0), 130.0);
    }
}

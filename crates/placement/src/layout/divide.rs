//! Divides pages in proportion to weights, with an upper limit for each recipient (water-filling).

/// Divides `pages` among `recipients`, each a weight above zero and a limit. What one cannot hold
/// goes to the others, so pages are left over only if all are full.
pub(super) fn by_weight(mut pages: u64, recipients: &[(u64, u64)]) -> Vec<u64> {
    let product = |one: u64, other: u64| u128::from(one) * u128::from(other);
    // Serve the recipients that fill up soonest first, so that no share has to be revised.
    let mut order: Vec<usize> = (0..recipients.len()).collect();
    order.sort_by(|&one, &other| {
        let ((weight, room), (other_weight, other_room)) = (recipients[one], recipients[other]);
        product(room, other_weight).cmp(&product(other_room, weight))
    });
    let mut weights: u128 = recipients
        .iter()
        .map(|&(weight, _)| u128::from(weight))
        .sum();
    let mut shares = vec![0; recipients.len()];
    for index in order {
        let (weight, room) = recipients[index];
        shares[index] = room.min(product(pages, weight).div_ceil(weights) as u64);
        pages -= shares[index];
        weights -= u128::from(weight);
    }
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_one_cannot_hold_goes_to_the_others_by_weight() {
        assert_eq!(by_weight(60, &[(1, 99), (2, 99), (3, 99)]), [10, 20, 30]);
        assert_eq!(by_weight(60, &[(1, 99), (2, 99), (3, 6)]), [18, 36, 6]);
        assert_eq!(by_weight(5, &[(1, 99), (1, 99)]), [3, 2]);
    }

    proptest! {
        #[test]
        fn pages_are_left_only_when_all_are_full(
            pages in 0..500_u64,
            recipients in prop::collection::vec((1..20_u64, 0..100_u64), 0..8),
        ) {
            let shares = by_weight(pages, &recipients);
            let room: u64 = recipients.iter().map(|&(_, room)| room).sum();
            prop_assert_eq!(shares.iter().sum::<u64>(), pages.min(room));
            prop_assert!(shares.iter().zip(&recipients).all(|(share, (_, room))| share <= room));
        }
    }
}

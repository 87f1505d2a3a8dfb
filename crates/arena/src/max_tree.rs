//! Finds the last of many numbers that is at least some value, in logarithmic time.

const FAN_OUT: usize = 16;

/// The numbers, which start as zeros, and above them levels of the maximum of each group.
pub(crate) struct MaxTree(Box<[Box<[[u16; FAN_OUT]]>]>);

impl MaxTree {
    /// `None` if there is no memory for it.
    pub(crate) fn new(len: usize) -> Option<Self> {
        let above = |&groups: &usize| (groups > 1).then(|| groups.div_ceil(FAN_OUT));
        let levels = std::iter::successors(Some(len.div_ceil(FAN_OUT)), above);
        let zeros = levels.map(|groups| bytemuck::try_zeroed_slice_box(groups).ok());
        zeros.collect::<Option<_>>().map(Self)
    }

    pub(crate) fn set(&mut self, mut index: usize, mut value: u16) {
        for level in &mut self.0 {
            let group = &mut level[index / FAN_OUT];
            if std::mem::replace(&mut group[index % FAN_OUT], value) == value {
                break;
            }
            (index, value) = (index / FAN_OUT, group.iter().copied().fold(0, u16::max));
        }
    }

    pub(crate) fn last_at_least(&self, least: u16) -> Option<usize> {
        self.0.iter().rev().try_fold(0, |group, level| {
            let place = level[group].iter().rposition(|&value| value >= least)?;
            Some(group * FAN_OUT + place)
        })
    }
}

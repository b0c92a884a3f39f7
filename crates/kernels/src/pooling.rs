//! Max pooling over windows of 2 × 2. libtorch's is slow on maps with few channels.

/// Where each window has its greatest value: the first of equal ones, or the last NaN, as in libtorch.
///
/// Maps lie as `[image, y, x, channel]`. The methods panic if a slice has not the length of its maps.
#[derive(Debug)]
pub struct Maxima {
    /// For each pooled value, its place in the maps.
    places: Vec<u32>,
    length: usize,
}

impl Maxima {
    /// `None` if the maps hold no window, or 2³² values or more.
    pub fn find(maps: &[f32], [images, height, width, channels]: [usize; 4]) -> Option<Self> {
        assert_eq!(maps.len(), images * height * width * channels);
        let count = images * (height / 2) * (width / 2) * channels;
        if count == 0 || u32::try_from(maps.len()).is_err() {
            return None;
        }
        let row = width * channels;
        let mut places = Vec::with_capacity(count);
        // Windows start at every pixel here, not every second, so that one loop runs on whole vectors.
        let mut sliding = vec![0; (width / 2 * 2 - 1) * channels];
        for image in 0..images {
            for y in (0..height - 1).step_by(2) {
                let start = (image * height + y) * row;
                let corners = [0, channels, row, row + channels].map(|corner| start + corner);
                choose(maps, corners, &mut sliding);
                sliding.chunks(channels).step_by(2).for_each(|pixel| places.extend(pixel));
            }
        }
        Some(Self { places, length: maps.len() })
    }

    /// Fills `pooled` with the values that `maps` have at the maxima.
    pub fn take(&self, maps: &[f32], pooled: &mut [f32]) {
        assert_eq!([maps.len(), pooled.len()], [self.length, self.places.len()]);
        pooled.iter_mut().zip(&self.places).for_each(|(value, &at)| *value = maps[at as usize]);
    }

    /// Adds `pooled` to `maps` at the maxima: the transpose of [`take`](Self::take).
    pub fn put(&self, pooled: &[f32], maps: &mut [f32]) {
        assert_eq!([maps.len(), pooled.len()], [self.length, self.places.len()]);
        pooled.iter().zip(&self.places).for_each(|(value, &at)| maps[at as usize] += value);
    }
}

fn choose(maps: &[f32], corners: [usize; 4], places: &mut [u32]) {
    let values = corners.map(|corner| &maps[corner..][..places.len()]);
    for (at, place) in places.iter_mut().enumerate() {
        let (mut greatest, mut chosen) = (values[0][at], corners[0] as u32);
        for corner in 1..4 {
            let value = values[corner][at];
            if (value > greatest) | value.is_nan() {
                (greatest, chosen) = (value, corners[corner] as u32);
            }
        }
        *place = chosen + at as u32;
    }
}

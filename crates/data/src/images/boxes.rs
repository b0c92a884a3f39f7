//! Boxes, and the maps that move them with their image.

use super::Window;

/// An object in an image.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct BoundingBox {
    /// The left, top, right and bottom edges, in pixels from the image's top left corner.
    pub edges: [f32; 4],
    /// The object's class.
    pub class: u32,
    /// Whether it covers many objects, and should count neither for nor against a detector.
    pub crowd: bool,
}

impl BoundingBox {
    /// A box around one object.
    pub fn new(edges: [f32; 4], class: u32) -> Self {
        Self { edges, class, crowd: false }
    }

    /// In square pixels, and 0 if the edges cross.
    pub fn area(&self) -> f32 {
        let [left, top, right, bottom] = self.edges;
        (right - left).max(0.0) * (bottom - top).max(0.0)
    }

    /// The part inside `window`, which may have no area.
    pub fn within(&self, window: Window) -> Self {
        let (left, top) = (window.left as f32, window.top as f32);
        let x = |x: f32| x.clamp(left, left + window.width as f32);
        let y = |y: f32| y.clamp(top, top + window.height as f32);
        let edges = self.edges;
        Self { edges: [x(edges[0]), y(edges[1]), x(edges[2]), y(edges[3])], ..*self }
    }

    /// The part inside `window`, unless the cut leaves less than a pixel's width or height.
    pub(super) fn cut_to(&self, window: Window) -> Option<Self> {
        let part = self.within(window);
        let [left, top, right, bottom] = part.edges;
        // Rounding takes a box that touches the border a hair beyond it.
        let is_whole = part.area() > 0.99 * self.area();
        (is_whole || (right - left).min(bottom - top) >= 1.0).then_some(part)
    }
}

/// The map from `(x, y)` to `(a x + b y + c, d x + e y + f)`, as `[[a, b, c], [d, e, f]]`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Affine(pub [[f64; 3]; 2]);

impl Affine {
    /// Changes nothing.
    pub const IDENTITY: Self = Self::scale(1.0, 1.0);

    /// Stretches away from the origin.
    pub const fn scale(x: f64, y: f64) -> Self {
        Self([[x, 0.0, 0.0], [0.0, y, 0.0]])
    }

    /// Moves right and down.
    pub const fn shift(x: f64, y: f64) -> Self {
        Self([[1.0, 0.0, x], [0.0, 1.0, y]])
    }

    /// This map, then `next`.
    pub fn then(self, next: Self) -> Self {
        let [xs, ys] = self.0;
        Self(next.0.map(|[a, b, c]| {
            [a * xs[0] + b * ys[0], a * xs[1] + b * ys[1], a * xs[2] + b * ys[2] + c]
        }))
    }

    /// The map that undoes this one. It is not finite if there is none.
    pub fn inverse(self) -> Self {
        let [[a, b, c], [d, e, f]] = self.0;
        let rows = [[e, -b, b * f - c * e], [-d, a, c * d - a * f]];
        Self(rows.map(|row| row.map(|entry| entry / (a * e - b * d))))
    }

    /// Where a point goes.
    pub fn point(self, x: f64, y: f64) -> [f64; 2] {
        self.0.map(|[a, b, c]| a * x + b * y + c)
    }

    /// The edges of the smallest upright box around a mapped one.
    pub fn edges(self, edges: [f32; 4]) -> [f32; 4] {
        let [left, top, right, bottom] = edges.map(f64::from);
        let corners = [(left, top), (right, top), (left, bottom), (right, bottom)]
            .map(|(x, y)| self.point(x, y));
        let extreme = |axis: usize, pick: fn(f64, f64) -> f64| {
            corners.iter().map(|corner| corner[axis]).fold(f64::NAN, pick) as f32
        };
        [extreme(0, f64::min), extreme(1, f64::min), extreme(0, f64::max), extreme(1, f64::max)]
    }
}

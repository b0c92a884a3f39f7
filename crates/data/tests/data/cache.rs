//! The cache of decoded images.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use isotrain_comm::Group;
use isotrain_data::images::transforms::RandomResizedCrop;
use isotrain_data::images::*;
use isotrain_data::{Dataset, Loader, LoaderOptions, Result, SampleKey};
use isotrain_testkit::launcher;

use crate::common::{plain_dataset, png, stream};

/// Ten images of 300 bytes, and a count of the reads.
#[derive(Default)]
struct Counted(AtomicUsize);

impl Source for Counted {
    fn len(&self) -> usize {
        10
    }

    fn read(&self, index: usize) -> Result<Stored> {
        self.0.fetch_add(1, Ordering::Relaxed);
        let [width, height] = [[20, 5], [10, 10]][index % 2];
        Ok(Stored::Encoded(png(width, height, 20 * index as u8)))
    }

    fn target(&self, _: usize) -> Target {
        Target::None
    }
}

#[test]
fn it_stays_within_its_bound_and_changes_no_batch() {
    let three_epochs = |cache: Option<Cache>| {
        let source = Arc::new(Counted::default());
        let dataset =
            plain_dataset(source.clone()).transform(RandomResizedCrop::new(4)).cache(cache);
        let loader = Loader::new(dataset, LoaderOptions::training(5, 0)).unwrap();
        (stream(&loader, 2, 1, 0..6), source.0.load(Ordering::Relaxed))
    };
    let (plain, _) = three_epochs(None);
    for (bytes, held) in [(0, 0), (1500, 4), (1 << 20, 10)] {
        let [cache] = Cache::shared(&Group::single(), bytes, [10]).unwrap();
        assert_eq!(three_epochs(Some(cache.clone())), (plain.clone(), 30 - 2 * held));
        assert_eq!((cache.images(), cache.bytes()), (held, 300 * held as u64));
    }
}

#[test]
fn ranks_find_what_others_decoded() {
    let work = |group: Group| -> std::result::Result<(), Box<dyn std::error::Error>> {
        let [other, cache] = Cache::shared(&group, 1 << 20, [7, 10])?;
        let source = Arc::new(Counted::default());
        let dataset = plain_dataset(source.clone()).cache(cache);
        let own = (group.rank()..10).step_by(3);
        own.clone().try_for_each(|index| dataset.sample(&SampleKey::new(index)).map(drop))?;
        group.barrier()?;
        for index in 0..10 {
            let image = dataset.sample(&SampleKey::new(index))?.image;
            assert_eq!(
                (image.width(), image.pixels()),
                ([20, 10][index % 2], &[20 * index as u8; 300][..])
            );
        }
        assert_eq!((source.0.load(Ordering::Relaxed), other.images()), (own.count(), 0));
        Ok(())
    };
    launcher(3).run(work).unwrap();
}

#[test]
fn it_serves_one_source_in_one_form() {
    let [cache] = Cache::shared(&Group::single(), 1 << 20, [10]).unwrap();
    let read = |dataset: ImageDataset| dataset.cache(cache.clone()).sample(&SampleKey::new(0));
    let source = Arc::new(Counted::default());
    assert!(
        read(plain_dataset(source.clone())).is_ok() && read(plain_dataset(source.clone())).is_ok()
    );
    let grey = ImageDataset::new(source, Normalize::new(&[0.0], &[1.0], 1).unwrap());
    for other in [grey, plain_dataset(Arc::new(Counted::default()))] {
        assert!(read(other).unwrap_err().to_string().ends_with("make a cache for each"));
    }
}

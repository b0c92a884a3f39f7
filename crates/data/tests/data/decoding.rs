//! Image files, against Pillow.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use isotrain_data::images::*;
use isotrain_testkit::{oracle, test_data};

use crate::common::{gaps, json_lines, png, raw_image};

fn as_stored() -> DecodeOptions {
    let mut options = DecodeOptions::default();
    options.exif_rotation = false;
    options
}

/// Returns how many files were compared.
fn compare_with_pillow(out: &Path, images: &[PathBuf]) -> usize {
    let mut args: Vec<&dyn AsRef<OsStr>> = vec![&out];
    args.extend(images.iter().map(|path| path as &dyn AsRef<OsStr>));
    oracle("pillow_images.py", &args);
    let (cases, mut wrong) = (json_lines(out.join("images.jsonl")), Vec::new());
    for (number, case) in cases.iter().enumerate() {
        let file = fs::read(case["path"].as_str().unwrap()).unwrap();
        for (ending, options) in [("upright", DecodeOptions::default()), ("stored", as_stored())] {
            let expected = raw_image(out.join(format!("{number}.{ending}")));
            let mut gaps = match decode(&file, options) {
                Ok(image) => gaps(&image, &expected),
                Err(error) => {
                    wrong.push(format!("{case}: {error}"));
                    continue;
                }
            };
            // Decoders differ on the colour under the clear parts of an animation.
            if let Some(mask) =
                Some(out.join(format!("{number}.opacity"))).filter(|mask| mask.exists())
            {
                let opacity = raw_image(mask);
                let mut opacities = opacity.pixels().iter();
                gaps.retain(|_| opacities.next() != Some(&0));
            }
            let largest = *gaps.iter().max().unwrap();
            let mean = gaps.iter().map(|&gap| f64::from(gap)).sum::<f64>() / gaps.len() as f64;
            // Lossy formats leave rounding and upsampling to the decoder, and so does a change of depth.
            let is_close = if case["lossy"] == true { mean < 1.0 } else { largest <= 1 };
            wrong.extend(
                (!is_close).then(|| format!("{case}: off by {largest}, {mean} on average")),
            );
        }
        let cut = decode(&file[..file.len() * 2 / 3], DecodeOptions::default());
        if cut.is_ok_and(|cut| Some(cut) != decode(&file, DecodeOptions::default()).ok()) {
            wrong.push(format!("{case} is filled in when cut short"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    cases.len()
}

#[test]
fn generated_images_match_pillow() {
    let out = tempfile::tempdir().unwrap();
    assert!(compare_with_pillow(out.path(), &[]) > 30);
    for name in ["40000.png", "40000.tif"] {
        let image = read_image(&out.path().join(name), DecodeOptions::default()).unwrap();
        assert_eq!(format!("{:.2}", f64::from(image.pixels()[0]) / 255.0), "0.61");
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_files_match_pillow_with_test_data() {
    let folders = ["image-formats", "flowers/val/daisy", "coco/images", "words"];
    let files: Vec<_> =
        folders.iter().flat_map(|folder| find_images(&test_data(folder)).unwrap()).collect();
    assert!(compare_with_pillow(tempfile::tempdir().unwrap().path(), &files) > 250);
}

#[test]
fn what_is_not_an_image_is_said() {
    let whole = png(3, 2, 7);
    assert!((0..whole.len() - 20).all(|length| decode(&whole[..length], as_stored()).is_err()));
    for (bytes, expected) in [
        (&whole[..45], "this PNG is truncated or damaged"),
        (b"", "the file is empty"),
        (b"\n<!DOCTYPE HTML><title>404</title>", "this is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "this is a Git LFS pointer"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "this is HEIC"),
        (b"BMW and other cars, a list", "this is not a JPEG"),
    ] {
        let error = decode(bytes, as_stored()).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_header_with_too_many_pixels_is_refused() {
    let mut png = png(1, 1, 0);
    png[16..24].copy_from_slice(&[60_000_u32.to_be_bytes(); 2].concat());
    let mut sum = flate2::Crc::new();
    sum.update(&png[12..29]);
    png[29..33].copy_from_slice(&sum.sum().to_be_bytes());
    let side = 60_000_u16;
    let frame =
        [&b"\xFF\xD8\xFF\xC0\0\x0B\x08"[..], &side.to_be_bytes(), &side.to_be_bytes()].concat();
    let jpeg = [&frame[..], b"\x01\x01\x11\0\xFF\xDA\0\x08\x01\x01\0\0\x3F\0\0\0"].concat();
    let screen = [&b"GIF89a"[..], &side.to_le_bytes(), &side.to_le_bytes()].concat();
    let gif =
        [&screen[..], b"\x80\0\0\0\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;"].concat();
    for file in [png, jpeg, gif] {
        let error = decode(&file, as_stored()).unwrap_err().to_string();
        assert_eq!(error, "an image must have 1 to 268435456 pixels, not 60000 × 60000");
    }
}

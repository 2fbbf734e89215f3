BEGIN TRANSACTION;
CREATE TABLE hpo_batch_answers (
	id VARCHAR(32) NOT NULL,
	result_id VARCHAR(32) NOT NULL,
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	name VARCHAR(255),
	budget_bytes BIGINT NOT NULL,
	max_batch BIGINT NOT NULL,
	bound VARCHAR(16) NOT NULL,
	eval_batch BIGINT,
	peak_bytes BIGINT NOT NULL,
	weights_bytes BIGINT NOT NULL,
	gradients_bytes BIGINT NOT NULL,
	optimizer_bytes BIGINT NOT NULL,
	activations_bytes BIGINT NOT NULL,
	other_bytes BIGINT NOT NULL,
	message TEXT NOT NULL,
	hit BOOLEAN NOT NULL,
	attempts TEXT NOT NULL,
	seconds DOUBLE NOT NULL,
	study VARCHAR(255),
	trial BIGINT,
	params TEXT NOT NULL,
	host VARCHAR(255) NOT NULL,
	username VARCHAR(255) NOT NULL,
	version VARCHAR(255) NOT NULL,
	created_us BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_answers" VALUES('7b433632f2d240a0a2a78eec4aa1bd90','95b2b0fbe115b972a1ea81d4157655f9','abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','net',75161927680,64,'memory',NULL,68720525312,1048576,0,0,68719476736,0,'',0,'[64]',2.0,'search',3,'{"width": 128}','node-1','worker','0.1.0',1798169075749828);
INSERT INTO "hpo_batch_answers" VALUES('00836ef2323e44bdbaaab73906925f99','2d8b3535e69bf0198e3b6eeedcfebee5','abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','alias',75161927680,32,'ceiling',NULL,34360786944,1048576,0,0,34359738368,0,'',1,'[]',2.0,'search',3,'{"width": 128}','node-1','worker','0.1.0',1798169075823994);
CREATE TABLE hpo_batch_curves (
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	mode VARCHAR(16) NOT NULL,
	variant VARCHAR(255) NOT NULL,
	host VARCHAR(255) NOT NULL,
	username VARCHAR(255) NOT NULL,
	version VARCHAR(255) NOT NULL,
	created_us BIGINT NOT NULL,
	curve TEXT NOT NULL,
	PRIMARY KEY (signature, environment, mode, variant)
);
INSERT INTO "hpo_batch_curves" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','train','','node-1','worker','0.1.0',1798169075749828,'{"format":1,"caching":false,"resident":{"weights":1048576,"gradients":0,"optimizer":0,"activations":0,"other":0},"polynomials":[[1048576.0,0.0,0.0],[0.0,1073741824.0,0.0]],"events":[0,1],"anchors":[]}');
CREATE TABLE hpo_batch_environments (
	id VARCHAR(64) NOT NULL,
	kind VARCHAR(16) NOT NULL,
	device VARCHAR(255) NOT NULL,
	capacity_bytes BIGINT NOT NULL,
	settings TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_environments" VALUES('08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','cuda','A100-80GB',85899345920,'{"torch": "2.13.0"}');
CREATE TABLE hpo_batch_leases (
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	token VARCHAR(32) NOT NULL,
	expires_ms BIGINT NOT NULL,
	PRIMARY KEY (signature, environment)
);
CREATE TABLE hpo_batch_models (
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	name VARCHAR(255),
	model_class VARCHAR(255) NOT NULL,
	parameter_count BIGINT NOT NULL,
	optimizer VARCHAR(255) NOT NULL,
	autocast VARCHAR(255),
	sample_shapes TEXT NOT NULL,
	created_us BIGINT NOT NULL,
	PRIMARY KEY (signature, environment)
);
INSERT INTO "hpo_batch_models" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','net','Net',8589934592,'Adam',NULL,'8',1798169075749828);
CREATE TABLE hpo_batch_observations (
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	id VARCHAR(32) NOT NULL,
	mode VARCHAR(16) NOT NULL,
	variant VARCHAR(255) NOT NULL,
	batch_size BIGINT NOT NULL,
	digest VARCHAR(255) NOT NULL,
	exact BOOLEAN NOT NULL,
	outcome VARCHAR(16) NOT NULL,
	allowed_bytes BIGINT NOT NULL,
	peak_bytes BIGINT NOT NULL,
	tensor_bytes BIGINT NOT NULL,
	seconds DOUBLE NOT NULL,
	message TEXT NOT NULL,
	study VARCHAR(255),
	trial BIGINT,
	host VARCHAR(255) NOT NULL,
	username VARCHAR(255) NOT NULL,
	version VARCHAR(255) NOT NULL,
	created_us BIGINT NOT NULL,
	PRIMARY KEY (signature, environment, id)
);
INSERT INTO "hpo_batch_observations" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','06fd7816533fe14f5fea94e94202b900','train','',70,'d70',1,'oom',75161927680,75162976256,75162976256,1.5,'',NULL,NULL,'node-1','worker','0.1.0',1798169075749828);
INSERT INTO "hpo_batch_observations" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','b41aa7948c257b34486e75f51379de27','train','',40,'d40',1,'fits',75161927680,42950721536,42950721536,1.5,'',NULL,NULL,'node-1','worker','0.1.0',1798169075749828);
INSERT INTO "hpo_batch_observations" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','bdcde98995df345c369415dc194a0c56','train','',64,'d64',1,'fits',75161927680,68720525312,68720525312,1.5,'',NULL,NULL,'node-1','worker','0.1.0',1798169075749828);
INSERT INTO "hpo_batch_observations" VALUES('abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','871cb42fa6404445a139669ca25b6c1c','train','',64,'d64',1,'late_oom',75161927680,68720525312,68720525312,1.5,'','search',3,'node-1','worker','0.1.0',1798169075835135);
CREATE TABLE hpo_batch_parameters (
	answer_id VARCHAR(32) NOT NULL,
	name VARCHAR(255) NOT NULL,
	result_id VARCHAR(32) NOT NULL,
	value VARCHAR(255) NOT NULL,
	number DOUBLE,
	PRIMARY KEY (answer_id, name)
);
INSERT INTO "hpo_batch_parameters" VALUES('7b433632f2d240a0a2a78eec4aa1bd90','width','95b2b0fbe115b972a1ea81d4157655f9','128',128.0);
INSERT INTO "hpo_batch_parameters" VALUES('00836ef2323e44bdbaaab73906925f99','width','2d8b3535e69bf0198e3b6eeedcfebee5','128',128.0);
CREATE TABLE hpo_batch_results (
	id VARCHAR(32) NOT NULL,
	answer_id VARCHAR(32) NOT NULL,
	signature VARCHAR(128) NOT NULL,
	environment VARCHAR(64) NOT NULL,
	name VARCHAR(255),
	budget_bytes BIGINT NOT NULL,
	max_batch BIGINT NOT NULL,
	bound VARCHAR(16) NOT NULL,
	eval_batch BIGINT,
	peak_bytes BIGINT NOT NULL,
	weights_bytes BIGINT NOT NULL,
	gradients_bytes BIGINT NOT NULL,
	optimizer_bytes BIGINT NOT NULL,
	activations_bytes BIGINT NOT NULL,
	other_bytes BIGINT NOT NULL,
	message TEXT NOT NULL,
	late_oom_batch BIGINT,
	created_us BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_results" VALUES('95b2b0fbe115b972a1ea81d4157655f9','7b433632f2d240a0a2a78eec4aa1bd90','abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','net',75161927680,40,'memory',NULL,42950721536,1048576,0,0,42949672960,0,'',64,1798169075749828);
INSERT INTO "hpo_batch_results" VALUES('2d8b3535e69bf0198e3b6eeedcfebee5','00836ef2323e44bdbaaab73906925f99','abababababababababababababababababababababababababababababababab','08785e3828396f171d2657ffbecc4a3413da9ea5050e3ab87e88693d60c9490d','alias',75161927680,32,'ceiling',NULL,34360786944,1048576,0,0,34359738368,0,'',NULL,1798169075823994);
CREATE TABLE hpo_batch_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT hpo_batch_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "hpo_batch_version" VALUES('0001');
CREATE INDEX hpo_batch_observations_outcome ON hpo_batch_observations (outcome);
CREATE INDEX hpo_batch_answers_model ON hpo_batch_answers (signature, environment);
CREATE INDEX hpo_batch_answers_result_id ON hpo_batch_answers (result_id);
CREATE INDEX hpo_batch_answers_study ON hpo_batch_answers (study, result_id);
CREATE INDEX hpo_batch_answers_host ON hpo_batch_answers (host, result_id);
CREATE INDEX hpo_batch_answers_username ON hpo_batch_answers (username, result_id);
CREATE INDEX hpo_batch_answers_version ON hpo_batch_answers (version, result_id);
CREATE INDEX hpo_batch_answers_created_us ON hpo_batch_answers (created_us, result_id);
CREATE INDEX hpo_batch_parameters_value ON hpo_batch_parameters (name, value, result_id);
CREATE INDEX hpo_batch_parameters_number ON hpo_batch_parameters (name, number, result_id);
CREATE INDEX hpo_batch_results_model ON hpo_batch_results (signature, environment);
CREATE INDEX hpo_batch_results_name ON hpo_batch_results (name, created_us);
CREATE INDEX hpo_batch_results_environment ON hpo_batch_results (environment, created_us);
CREATE INDEX hpo_batch_results_created_us ON hpo_batch_results (created_us);
CREATE INDEX hpo_batch_results_max_batch ON hpo_batch_results (max_batch);
CREATE INDEX hpo_batch_results_peak_bytes ON hpo_batch_results (peak_bytes);
CREATE VIEW hpo_batch_limits AS
SELECT r.signature, r.name, e.kind, e.device, e.capacity_bytes, r.max_batch, r.bound, r.eval_batch,
       r.peak_bytes, r.budget_bytes, r.weights_bytes, r.gradients_bytes, r.optimizer_bytes,
       r.activations_bytes, r.other_bytes, r.late_oom_batch, r.message, m.model_class, m.parameter_count,
       m.optimizer, m.autocast, m.sample_shapes, a.study, a.trial, a.params, a.host, a.username, a.version,
       datetime(r.created_us / 1000000, 'unixepoch') AS created_at, r.environment, e.settings
FROM hpo_batch_results r
JOIN hpo_batch_environments e ON e.id = r.environment
JOIN hpo_batch_models m ON m.signature = r.signature AND m.environment = r.environment
JOIN hpo_batch_answers a ON a.id = r.answer_id;
COMMIT;
